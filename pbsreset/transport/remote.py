"""Calls functions on other hosts, side by side, over one channel to each."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from pbsreset.transport import signals
from pbsreset.transport.channel import ANY_PYTHON, Call, CallFailed, Channel, ChannelLost, wait
from pbsreset.transport.deadline import Deadline
from pbsreset.transport.shapes import conform

# How many hosts are called at once.
_FANOUT = 32
# Each open channel costs a process and two file descriptors. Further hosts log in for every call.
_MOST_KEPT = 128
# Every host gets this long, so that a sound one is not written off at the end of some short wait.
_LEAST_SECONDS = 3.0
_SSH = (
    *("ssh", "-T", "-oBatchMode=yes", "-oForwardAgent=no", "-oForwardX11=no"),
    *("-oConnectTimeout=10", "-oServerAliveInterval=30"),
)
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")

_Command = tuple[str, ...]
_log = logging.getLogger(__name__)


class Failure(NamedTuple):
    reason: str
    is_timeout: bool = False


class _Pool:
    """The channels that wait for their next call. One that is in use is not in the pool."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._idle: dict[_Command, tuple[Channel, dict[str, str]]] = {}

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Until the outermost such block ends, each host is logged in to only once."""
        with self._lock:
            self._open_blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                unwanted = [] if self._open_blocks else list(self._idle)
                channels = [self._idle.pop(command)[0] for command in unwanted]
            if channels:
                _close_all(channels)

    def take(self, command: _Command, environment: dict[str, str]) -> Channel | None:
        with self._lock:
            channel, started_with = self._idle.pop(command, (None, None))
        # Under other variables, such as DOCKER_HOST, the same command may lead to another host.
        if channel and (started_with != environment or wait([channel], 0)):
            channel.close()
            return None
        return channel

    def put(self, command: _Command, environment: dict[str, str], channel: Channel) -> None:
        with self._lock:
            if self._open_blocks and command not in self._idle and len(self._idle) < _MOST_KEPT:
                self._idle[command] = channel, environment
                return
        channel.close()


_pool = _Pool()


def channels_kept_open() -> AbstractContextManager[None]:
    """A function and no bound method, so that a root process can be told to call it by name."""
    return _pool.kept_open()


class Caller:
    """Serves one reset. `prefix` is --remote-command, or None for ssh."""

    def __init__(self, prefix: str | None) -> None:
        self._prefix = prefix
        self._called: set[str] = set()

    def call(
        self, calls: Mapping[str, Sequence[Call]], deadline: Deadline
    ) -> tuple[dict[str, Any], dict[str, Failure]]:
        """Return the result from each host that gave one, and the reason for each that did not."""
        # Wait half of the time left, so that hosts that hang leave time for the work on the others.
        seconds = max(deadline.remaining() / 2, _LEAST_SECONDS)
        limit, environment = Deadline(seconds), _environment()
        failures = {
            one: Failure("not a host name") for one in calls if not _HOST_NAME.fullmatch(one)
        }
        queued = [host for host in calls if host not in failures]
        self._drop_stale_channels(queued, environment)
        results: dict[str, Any] = {}
        busy: dict[Channel, str] = {}
        try:
            while (queued or busy) and limit.remaining():
                if queued and len(busy) < _FANOUT:
                    host = queued.pop(0)
                    _log.debug("calling %s on %s", calls[host][-1][0].__name__, host)
                    try:
                        channel = self._channel_to(host, environment)
                    except OSError as error:
                        failures[host] = Failure(f"cannot run {error.filename}: {error.strerror}")
                        continue
                    busy[channel] = host
                    channel.send(*calls[host])
                    continue
                for channel in wait(busy, limit.remaining()):
                    host = busy[channel]
                    try:
                        results[host] = _typed(channel.receive(), calls[host][-1][0])
                    except (CallFailed, ChannelLost) as error:
                        # "timed out" is how ssh, and a wait on the host, word their time limits.
                        failures[host] = Failure(str(error), "timed out" in str(error))
                        channel.close()
                    else:
                        _pool.put(self._command(host), environment, channel)
                    del busy[channel]
        finally:
            for channel in busy:
                channel.kill()
        silent = Failure(f"no answer within {seconds:.0f} s", is_timeout=True)
        failures |= dict.fromkeys([*busy.values(), *queued], silent)
        return {host: results[host] for host in calls if host in results}, failures

    def _drop_stale_channels(self, hosts: Sequence[str], environment: dict[str, str]) -> None:
        """Test those that an earlier reset left open, since a host may have restarted meanwhile."""
        commands = [self._command(host) for host in hosts if host not in self._called]
        self._called.update(hosts)
        unproven = {found: one for one in commands if (found := _pool.take(one, environment))}
        limit = Deadline(_LEAST_SECONDS)
        try:
            for channel in unproven:
                channel.send((os.getpid, ()))
            while unproven and (answered := wait(unproven, limit.remaining())):
                for channel in answered:
                    try:
                        channel.receive()
                        _pool.put(unproven[channel], environment, channel)
                    except (CallFailed, ChannelLost):
                        channel.close()
                    del unproven[channel]
        finally:
            for channel in unproven:
                channel.kill()

    def _channel_to(self, host: str, environment: dict[str, str]) -> Channel:
        command = self._command(host)
        # A prefix may name a file in the current folder, or begin with sudo.
        return _pool.take(command, environment) or Channel(
            command, json, folder=None, sends_modules=True, shares_session=True
        )

    def _command(self, host: str) -> _Command:
        if self._prefix is None:
            return (*_SSH, host, shlex.join(ANY_PYTHON))
        words = shlex.split(self._prefix if "{host}" in self._prefix else self._prefix + " {host}")
        return (*(word.replace("{host}", host) for word in words), *ANY_PYTHON)


def _environment() -> dict[str, str]:
    """Without the variable that pytest changes for every test."""
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _close_all(channels: Collection[Channel]) -> None:
    limit = Deadline(_LEAST_SECONDS)
    with signals.postponed():
        # Hang up on all first, so that they end side by side.
        for channel in channels:
            channel.hang_up()
        for channel in channels:
            channel.close(limit.remaining())


def _typed(result: Any, function: Callable[..., Any]) -> Any:
    """Convert a JSON result to the function's return type. If that fails, it stays as it is."""
    with suppress(TypeError, NameError, KeyError):
        return conform(result, _annotations(function)["return"])
    return result


_annotations = cache(get_type_hints)
