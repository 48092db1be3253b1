"""The side of whoever asks for a private scheduler. A keeper, in its own process, does the work."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pbsreset import errors
from pbsreset.baselines.store import name_or_file
from pbsreset.core.enclosing import aimed_environment, switch_environment
from pbsreset.core.options import request_for
from pbsreset.errors import ResetFailed
from pbsreset.plugin.model import DEFAULT_TIMEOUT
from pbsreset.private import clients, shape
from pbsreset.private.login import Login
from pbsreset.transport import far_end, signals
from pbsreset.transport import sudo as sudo_
from pbsreset.transport.channel import CallFailed, Channel, ChannelLost, own_python

_log = logging.getLogger(__name__)
# Named and not imported, since only the keeper's own process needs all that it imports.
_KEEPER = "pbsreset.private.keeper"


def order(
    scheduler: str | None = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    archive_dir: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    stock_timing: bool = False,
    **shape_options: Any,
) -> dict[str, Any]:
    """What a keeper is asked for. It has another current folder, so paths are made absolute."""
    request_for({"timeout": timeout})
    wanted = shape.checked(shape_options)
    start = None if baseline is None else name_or_file(baseline)
    if archive_dir is not None:
        # Made here, so that it is the caller's own even if the keeper runs as root.
        _make_writable(Path(archive_dir))
    return {
        "scheduler": scheduler,
        "baseline_name": start if isinstance(start, str) else None,
        "baseline_file": str(start) if isinstance(start, Path) else None,
        "ssh": wanted.pop("ssh", False),
        "shape": wanted,
        "archive_dir": None if archive_dir is None else os.path.abspath(archive_dir),
        "timeout": timeout,
        "stock_timing": stock_timing,
        "for_user": [os.geteuid(), os.getegid()] if os.geteuid() else None,
    }


def _make_writable(folder: Path) -> None:
    with suppress(OSError):
        folder.mkdir(parents=True)
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise errors.Refused(f"logs cannot be kept in {folder}; choose another --archive-dir")


class Keeper:
    """A keeper's process. It removes its scheduler when told to, or when this process has gone."""

    def __init__(self, asked: Mapping[str, Any], prefix: Sequence[str] = ()) -> None:
        self.started: dict[str, Any] = {}
        self._channel = Channel([*prefix, *own_python(_KEEPER)], json)
        order = {**asked, "owner": os.getpid(), "environment": dict(os.environ)}
        self._channel.send((far_end.call, (_KEEPER, "keep", [order])))

    def wait_until_ready(self) -> None:
        self.started = self._answer()
        _log.debug("%s", self.started["timing"])

    def close(self) -> None:
        with signals.postponed():
            self._channel.hang_up()
            try:
                if self.started:
                    self._answer()
            finally:
                self._channel.close(seconds=None)

    def _answer(self) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = self._channel.receive()
        except (CallFailed, ChannelLost) as error:
            raise ResetFailed(
                f"the private scheduler's keeper ended ({error}); "
                "the next `pbsreset private` removes whatever it left"
            ) from None
        for warning in answer.get("warnings", ()):
            _log.warning("%s", warning)
        if "error" in answer:
            raise getattr(errors, answer.get("kind", ""), ResetFailed)(answer["error"])
        return answer


@contextmanager
def _kept(asked: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    with closing(Keeper(asked)) as keeper:
        keeper.wait_until_ready()
        yield keeper.started


class PrivateScheduler:
    """A real scheduler with its own home, ports and scratch folder, for the length of a `with`.

    Within the block, this process and all that it starts reach that scheduler, unless
    `set_environment` is false. `baseline` is a name or an exported file. With `sudo`, only the
    scheduler runs as root. With `stock_timing`, its daemons' pauses are not shortened.
    """

    scheduler: str
    folder: Path
    environment: dict[str, str]
    """The whole environment for a command that should use it."""
    ssh: Login | None
    """With the argument `ssh`, the port, key and configuration file of its login."""

    def __init__(
        self,
        scheduler: str | None = None,
        *,
        baseline: str | os.PathLike[str] | None = None,
        cpus: int | None = None,
        nodes: int | str | Sequence[str] | None = None,
        gpus: int | None = None,
        partitions: str | Sequence[str] | None = None,
        accounting: bool = True,
        ssh: bool = False,
        stock_timing: bool = False,
        archive_dir: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        sudo: bool = False,
        set_environment: bool = True,
    ) -> None:
        self._order = order(
            scheduler,
            baseline=baseline,
            archive_dir=archive_dir,
            timeout=timeout,
            stock_timing=stock_timing,
            cpus=cpus,
            nodes=nodes,
            gpus=gpus,
            partitions=partitions,
            accounting=accounting,
            ssh=ssh,
        )
        self._sudo = sudo
        self._sets_environment = set_environment

    def __enter__(self) -> PrivateScheduler:
        with ExitStack() as stack:
            # Make the namespace first, so that the daemons share it, and see what tests mount.
            is_apart = self._sets_environment and stack.enter_context(clients.own_mount_namespace())
            started = stack.enter_context(sudo_.runner(self._sudo).entered(_kept, self._order))
            self.scheduler, self.folder = started["scheduler"], Path(started["folder"])
            self._warnings: list[str] = started["warnings"]
            self.environment = aimed_environment(started, os.environ)
            self.ssh = Login.in_environment(self.environment)
            if self._sets_environment:
                stack.callback(switch_environment(self.environment))
                stack.enter_context(clients.tagged_as_client(self.folder))
            if is_apart:
                stack.enter_context(clients.standard_files_mounted(started["standard_files"]))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
