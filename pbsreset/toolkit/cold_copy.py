"""Packs a home into one tar file, and unpacks it again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pbsreset.plugin import SchedulerContext, SchedulerError
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.onhost.census import Census

# tar exits with this when a daemon wrote to a folder meanwhile, which does no harm.
_CHANGED_MEANWHILE = 1


def add(context: SchedulerContext, file: Path, folder: str, left_out: Sequence[str]) -> None:
    """Append the folder's content to the file, but for what matches these glob patterns."""
    excluded = _excluding([*left_out, files.OLD_HOME + "*"])
    words = ["tar", "--append", "--file", str(file), *excluded, "-C", folder, "."]
    result = context.command(*words, check=False)
    if result.code not in (0, _CHANGED_MEANWHILE):
        raise OSError(f"could not copy the home: {result.err.strip()}")


def unpack(
    context: SchedulerContext, file: Path, folder: str, left_out: Sequence[str] = ()
) -> None:
    options = ["--extract", "--same-permissions", *_excluding(left_out)]
    context.command("tar", *options, "--file", file, "-C", folder)


def _excluding(patterns: Sequence[str]) -> list[str]:
    # To tar, unlike to glob, a backslash in a pattern is an escape.
    excluded = ["--exclude=./" + pattern.replace("\\", "\\\\") for pattern in patterns]
    return ["--anchored", "--no-wildcards-match-slash", *excluded]


@contextmanager
def frozen(cluster: Cluster[Any], name: str) -> Iterator[None]:
    """Within the block, this daemon of this host is paused, so that its files hold still."""

    def wake(process: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess):
            process.resume()

    with ExitStack() as stack:
        for _ in cluster.context.deadline.poll(f"the {name} to pause"):
            if not (members := Census(cluster.here).members(name)):
                raise SchedulerError(f"the {name} is not running")
            if all(member.state == "T" for member in members):
                break
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    stack.callback(wake, process := psutil.Process(member.pid))
                    process.suspend()
        yield
