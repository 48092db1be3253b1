"""One installation, opened for one call: its scheduler plugin, its lock, and what can be seen."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from pbsreset.baselines.store import Baselines
from pbsreset.core import enclosing, guards, lock, registry
from pbsreset.core.health import Health
from pbsreset.core.job_processes import JobProcesses
from pbsreset.core.journal import Journal
from pbsreset.core.replacement import Replacement
from pbsreset.errors import HostsUninspected, Message, Refused, ResetFailed
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.plugin.recovery import CutOutput
from pbsreset.plugin.scheduler import CAPABILITIES, Configure, Disarm, Scheduler, require
from pbsreset.results import Problem, ProblemKind, Workload
from pbsreset.transport import remote, signals

# A first look gets this long, and at most a third of the time left, so that a server that hangs
# leaves time for a route that does without it.
_FIRST_ANSWER_SECONDS = 20.0
# Once the server has let a look time out, each further one gets only this long.
_FURTHER_ANSWER_SECONDS = 3.0


class OpenInstallation:
    def __init__(self, context: SchedulerContext, name: str, scheduler: Scheduler) -> None:
        self.context = context
        self.name = name
        self.scheduler = scheduler
        self.site = scheduler.site
        self.capabilities = frozenset(kind for kind in CAPABILITIES if isinstance(scheduler, kind))
        self.journal = Journal()
        self.processes = JobProcesses(context, scheduler, lambda: self.journal)
        self.health = Health(context, scheduler)
        self.baselines = Baselines(self.site)
        self.replacement = Replacement(context, scheduler, lambda: self.journal)
        self.guard = guards.ProductionGuard(context, scheduler)
        self.has_made_room = False
        """Whether jobs' processes were killed, or their output cut, for a full disk."""
        self._answer_seconds = _FIRST_ANSWER_SECONDS

    def require(self, capability: type) -> None:
        require(capability, self.capabilities, self.name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock.exclusive(self.site.home, self.context):
            if self.site.privileged:
                journal = Journal.open(
                    self.site.home, self.context.warn, self.context.request.dry_run
                )
                self.context.journal = self.journal = journal
            yield

    @contextmanager
    def short_timeout(self) -> Iterator[None]:
        """Give a block of read-only queries a short timeout, in case the server hangs."""
        deadline, began = self.context.deadline, time.monotonic()
        seconds = min(self._answer_seconds, deadline.remaining() / 3)
        try:
            with deadline.limited(seconds):
                yield
        finally:
            if time.monotonic() - began >= seconds:
                self._answer_seconds = _FURTHER_ANSWER_SECONDS

    def find_hosts(self, also: Sequence[str] = ()) -> list[str]:
        with self.short_timeout():
            hosts = {*self.scheduler.other_hosts(), *also}
        self.journal.hosts_found(hosts | self._remembered_hosts(hosts))
        self.context.hosts.include(self.journal.hosts)
        return self.journal.hosts

    def _remembered_hosts(self, listed: set[str]) -> set[str]:
        """The journal's hosts that are not listed now. A working server's list overrules them."""
        journal = self.journal
        missing = {*journal.hosts, *journal.marks} - listed - {self.context.hosts.here}
        if not missing or journal.unfinished or self.workload_if_known() is None:
            return missing & set(journal.hosts)
        for host in sorted(missing):
            if host in journal.behind:
                self.context.warn(f"{host} is not in use any more, and may be half replaced")
            if journal.marks.get(host):
                self.context.warn(f"{host} is not in use any more, and may still run job processes")
            journal.host_retired(host)
        return set()

    def repair(self) -> bool:
        """Make room on a full disk, and start dead daemons. Whether anything was done."""
        return self.make_room(if_full=True) | self.health.repair()

    def has_dead_daemons(self) -> bool:
        """Whether a daemon is dead or frozen, as far as can be told."""
        try:
            with readable_errors(), self.context.deadline.replaced(_FIRST_ANSWER_SECONDS):
                problems = self.health.problems()
        except ResetFailed:
            return False
        lasting = (one for one in problems if not one.passing and one.happened_at is None)
        return any(
            not has_full_disk([one]) and one.kind is not ProblemKind.NO_NODE for one in lasting
        )

    def make_room(self, if_full: bool = False) -> bool:
        """Kill the jobs' processes and cut their output. Whether there was any to cut."""
        if if_full:
            with self.short_timeout():
                if not has_full_disk(self.health.problems()):
                    return False
        self.has_made_room = True
        if self.site.privileged and isinstance(self.scheduler, Disarm):
            # On a full disk the server may be dead, or unable to save the change.
            with suppress(ResetFailed, OSError), self.short_timeout():
                self.scheduler.disarm()
        self.processes.record()
        self.processes.kill()
        if not isinstance(self.scheduler, CutOutput):
            return False
        killed = [mark.job for marks in self.processes.marks().values() for mark in marks]
        cut = self.scheduler.cut_output(killed if self.context.request.spares_jobs else None)
        if cut:
            more = f" and {len(cut) - 1:,} more" if cut[1:] else ""
            self.context.warn(f"the disk was full, so the jobs' output was cut: {cut[0]}{more}")
        return bool(cut)

    def workload_if_known(self) -> Workload | None:
        try:
            with self.short_timeout():
                return self.scheduler.look()
        except ResetFailed:
            return None

    def save_baseline(self, name: str, cold_copy: bool = True) -> None:
        assert isinstance(self.scheduler, Configure)
        configuration = self.scheduler.configuration()
        self.require_all_hosts()
        for section, record in configuration.items():
            if section.startswith("file ") and "unread" in record:
                raise Refused(f"will not save {section}, {record['unread']}; put a file there")
        # Make no copy if a host's files are unknown, since a restore would then lose them.
        copier = self.scheduler if cold_copy and not self.context.hosts.uninspected else None
        self.baselines.save(name, copier, configuration, self.context.hosts.others)

    def require_all_hosts(self) -> None:
        hosts = self.context.hosts
        if hosts.uninspected and not self.context.request.server_only:
            named = "; ".join(f"{host} ({why})" for host, why in sorted(hosts.uninspected.items()))
            raise HostsUninspected(
                Message(
                    f"could not inspect {named}, so nothing is known of job processes there; ",
                    hosts.remedy(),
                )
            )


def has_full_disk(problems: Sequence[Problem]) -> bool:
    return any(problem.kind == ProblemKind.FULL_DISK for problem in problems)


@contextmanager
def opened(
    request: Request, progress: Callable[[str], None] | None = None
) -> Iterator[OpenInstallation]:
    aimed = enclosing.aimed(request.scheduler)
    with signals.unwinding(), readable_errors(), aimed as private, remote.channels_kept_open():
        context = SchedulerContext(request, progress)
        name, plugin = registry.scheduler(request.scheduler, context.warn)
        with closing(plugin(context)) as scheduler:
            if private:
                private.check(scheduler.site, request)
            guards.check_named_server(scheduler.site, request)
            yield OpenInstallation(context, name, scheduler)


@contextmanager
def readable_errors() -> Iterator[None]:
    """Report an OSError, such as a full disk, as a failed reset and not as a bug."""
    try:
        yield
    except OSError as error:
        raise ResetFailed(str(error)) from error
