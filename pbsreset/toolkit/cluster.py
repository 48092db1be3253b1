"""The daemons of all hosts: how they are, and stopping them and bringing them back."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from pbsreset.errors import Refused, ResetFailed, SchedulerError
from pbsreset.plugin import Problem, ProblemKind, SchedulerContext
from pbsreset.toolkit.onhost import daemon_control, prerequisites, processes, restarting
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Layout, Startup
from pbsreset.transport.channel import Call
from pbsreset.transport.shapes import conform

# The number is the version of the format.
_STARTUPS_FACT = "startups 1"

L = TypeVar("L", bound=Layout)
Result = TypeVar("Result")


class _JournalledStartups:
    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        self._checked: tuple[object, dict[str, dict[str, Startup]]] = None, {}
        """The journal's record as last read, and what it says. Every call on a host needs it."""

    def on(self, host: str) -> dict[str, Startup]:
        return self._all().get(host, {})

    def keep(self, seen: Mapping[str, Mapping[str, Startup]]) -> None:
        """Journal how these daemons were started. Earlier records of dead daemons are kept."""
        kept = {host: dict(startups) for host, startups in self._all().items()}
        for host, startups in seen.items():
            kept.setdefault(host, {}).update(startups)
        if any(seen.values()):
            self._context.keep_fact(_STARTUPS_FACT, json.loads(json.dumps(kept)))

    def _all(self) -> dict[str, dict[str, Startup]]:
        kept: Any = self._context.journal.facts.get(_STARTUPS_FACT)
        if kept is not self._checked[0]:
            try:
                self._checked = kept, conform(kept or {}, dict[str, dict[str, Startup]])
            except TypeError:
                self._context.warn("the journal's record of how the daemons ran is damaged")
                return {}
        return self._checked[1]


class Cluster(ABC, Generic[L]):
    """A plugin fills in the first part. The rest is the same for every scheduler."""

    layout: Callable[..., L]
    server_daemons: Sequence[str]
    """The daemons without which the server cannot be asked, the server itself first."""
    server_starts_first = False
    """Whether it must answer before the other daemons are started."""
    start_seconds = 30.0
    """How long a start may take. A server with a broken datastore goes on trying for ever."""

    def __init__(self, context: SchedulerContext) -> None:
        self.context = context
        self._startups = _JournalledStartups(context)

    @abstractmethod
    def other_hosts(self) -> Sequence[str]:
        """Execution hosts besides this one, as far as they can be known with the server down."""

    @abstractmethod
    def ping(self) -> None:
        """Raise SchedulerError unless the server answers."""

    @abstractmethod
    def problems_seen_by_server(self) -> Iterable[Problem]: ...

    def layout_arguments(self, host: str) -> Sequence[Any] | None:
        """What `layout` is called with on that host. None leaves the host's daemons alone."""
        return ()

    def start_obstacle(self) -> str | None:
        """Why the daemons could not be started on this host."""
        return None

    def disconnect(self) -> None:
        """Drop any connection, since the server is being stopped or has been started anew."""

    def after_start(self) -> None:
        """Called once restarted daemons answer."""

    @property
    def here(self) -> L:
        host = self.context.hosts.here
        layout = self.layout(*self.layout_arguments(host) or ())
        restarting.recall(layout, self._startups.on(host))
        return layout

    def everywhere(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Call an `onhost` function on every host, with that host's layout as first argument."""
        return self.each(function, dict.fromkeys(self.context.hosts.reachable(), arguments))

    def each(
        self, function: Callable[..., Result], arguments: Mapping[str, Sequence[Any]]
    ) -> dict[str, Result]:
        calls: dict[str, list[Call]] = {
            host: [
                (self.layout, made_from),
                (restarting.recall, [self._startups.on(host)]),
                (function, given),
            ]
            for host, given in arguments.items()
            if (made_from := self.layout_arguments(host)) is not None
        }
        return self.context.hosts.chain(calls)

    def health(self) -> list[Problem]:
        by_host, here = self.everywhere(daemon_control.problems), self.context.hosts.here
        problems = [
            Problem(
                one.part if host == here else f"{one.part} on {host}",
                one.message,
                tuple(one.log),
                happened_at=one.happened_at,
                kind=ProblemKind(one.kind),
            )
            for host, found in by_host.items()
            for one in found
        ]
        if ProblemKind.DEAD in {one.kind for one in problems} and (why := self.start_obstacle()):
            problems.insert(0, Problem("host", why))
        if any(one.daemon in self.server_daemons for one in by_host.get(here, ())):
            return problems
        try:
            return [*problems, *self.problems_seen_by_server()]
        except ResetFailed as error:
            return [*problems, self.passing(self.server_daemons[0], str(error))]

    def passing(self, part: str, message: str, daemon: str | None = None) -> Problem:
        """A problem that waiting may cure, with the last lines of the daemon's or part's log."""
        log = daemon_control.log_tail(self.here, daemon or part)
        return Problem(part, message, tuple(log), passing=True)

    def server_problem(self) -> str | None:
        """Why no answer can come from the server, as far as this host's processes show."""
        problems = Census(self.here).problems()
        down = [name for name in self.server_daemons if name in problems]
        return f"{down[0]} is {problems[down[0]]}" if down else None

    def check_restart(self, names: Sequence[str] | None = None) -> None:
        """Raise Refused unless these daemons, or all, can be started again as they run."""
        for host, obstacle in self.everywhere(prerequisites.obstacle, names is None).items():
            if obstacle:
                raise Refused(f"the daemons would not start again on {host}: {obstacle}")
        self._observe(dict.fromkeys(self.context.hosts.reachable(), names), Refused)

    def stop(
        self, names: Sequence[str] | None = None, signals: Mapping[str, int] | None = None
    ) -> None:
        """Kill these daemons, or all, on every host. `signals` replace their usual ones."""
        self.stop_on(dict.fromkeys(self.context.hosts.reachable(), names), signals)

    def stop_on(
        self, names: Mapping[str, Sequence[str] | None], signals: Mapping[str, int] | None = None
    ) -> None:
        """Journal how each host's daemons run, then kill them."""
        self._startups.keep(self._observe(names, ResetFailed))
        how = self.context.deadline.remaining(), signals, self.context.request.spares_jobs
        self.each(daemon_control.stop, {host: (names[host], *how) for host in names})

    def _observe(
        self, names: Mapping[str, Sequence[str] | None], failure: type[Exception]
    ) -> dict[str, dict[str, Startup]]:
        sparing = self.context.request.spares_jobs
        found = self.each(restarting.observe, {host: (names[host], sparing) for host in names})
        if lines := [f"on {host}, {line}" for host in found for line in found[host].objections]:
            heading = (
                "will not stop daemons that would not come back as they are "
                "(limits and priority pass on from the shell that runs pbsreset):"
            )
            raise failure("\n  ".join([heading, *lines]))
        return {host: found[host].startups for host in found}

    def start_dead(self, hosts: Sequence[str], only: Sequence[str] | None = None) -> list[str]:
        """Like `revive`, but without waiting for the server."""
        arguments = self.context.deadline.allowance(self.start_seconds), only
        return self.report_revivals(
            self.each(daemon_control.revive, dict.fromkeys(hosts, arguments))
        )

    def report_revivals(self, found: Mapping[str, daemon_control.Revival]) -> list[str]:
        """Warn of what differs after a restart on these hosts, and say what was done."""
        for host in found:
            for difference in found[host].differences:
                self.context.warn(f"restarted on {host}, {difference}")
        return [f"{line} on {host}" for host in found for line in found[host].done]

    def revive(self) -> list[str]:
        """Wake frozen daemons, start dead ones, wait for the server, and say what was done."""
        try:
            done = self.start_server() if self.server_starts_first else []
            rest = self.start_dead(self.context.hosts.reachable())
            if rest and not done:
                self.await_server()
            done += rest
            if is_starting := not done and self._server_is_starting():
                self.await_server()
            if done or is_starting:
                self.after_start()
        except (OSError, ResetFailed) as error:
            causes = filter(None, [self.start_obstacle(), str(error)])
            raise ResetFailed("\n  ".join(causes)) from None
        return done

    def start_server(self) -> list[str]:
        """The first part of `revive`, if `server_starts_first`."""
        if done := self.start_dead([self.context.hosts.here], self.server_daemons):
            self.await_server()
        return done

    def _server_is_starting(self) -> bool:
        """Whether somebody else, such as a reset that was killed, has only just started it."""
        server = Census(self.here).main(self.server_daemons[0])
        if server and time.time() - processes.start_time(server) < self.start_seconds:
            try:
                self.ping()
            except SchedulerError:
                return True
        return False

    def start_stopped(self) -> None:
        """Like `revive`, and also start what ran although the configuration does not ask for it."""
        self.revive()
        self.everywhere(
            daemon_control.start_stopped, self.context.deadline.allowance(self.start_seconds)
        )

    def await_server(self) -> None:
        """Until it answers. Fail at once if the daemon that was started for it has ended."""
        self.disconnect()
        deadline, layout, cause = self.context.deadline, self.here, ""
        server = layout.daemon(self.server_daemons[0]).parent or self.server_daemons[0]
        with deadline.limited(self.start_seconds):
            for _ in deadline.poll(lambda: f"the server to answer ({cause})"):  # noqa: B023
                try:
                    self.ping()
                    return
                except SchedulerError as error:
                    cause = str(error)
                # Wait while it has any process: one that forks into the background is for a
                # moment neither in its pid file nor the leader of a session.
                census = Census(layout)
                if census.is_dead(server) and not census.members(server):
                    log = daemon_control.log_tail(layout, server)
                    raise ResetFailed("\n    ".join([f"{server} ended while starting", *log]))
