"""One installation, opened for one call: its scheduler plugin, its lock, and what can be seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from pbsreset.core import guards, lock, registry
from pbsreset.core.baselines import Baselines
from pbsreset.core.health import Health
from pbsreset.core.job_processes import JobProcesses
from pbsreset.core.journal import Journal
from pbsreset.errors import HostsUninspected, ResetFailed
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.plugin.scheduler import CAPABILITIES, Configure, Scheduler, require
from pbsreset.results import Workload
from pbsreset.system import signals

# A first look gets this long, and at most a third of the time left, so that a server that hangs
# leaves time for a route that does without it.
_FIRST_ANSWER_SECONDS = 30.0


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

    def require(self, capability: type) -> None:
        require(capability, self.capabilities, self.name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock.exclusive(self.site.home, self.context):
            if self.site.privileged:
                self.context.journal = self.journal = Journal.open(self.site.home)
            yield

    @contextmanager
    def impatient(self) -> Iterator[None]:
        deadline = self.context.deadline
        with deadline.limited(min(_FIRST_ANSWER_SECONDS, deadline.remaining() / 3)):
            yield

    def find_hosts(self, also: Sequence[str] = ()) -> list[str]:
        with self.impatient():
            hosts = sorted({*self.scheduler.other_hosts(), *self.journal.hosts, *also})
        self.journal.hosts = hosts
        self.context.hosts.include(hosts)
        return hosts

    def workload_if_known(self) -> Workload | None:
        try:
            with self.impatient():
                return self.scheduler.look()
        except ResetFailed:
            return None

    def save_baseline(self, name: str, cold_copy: bool = True) -> None:
        assert isinstance(self.scheduler, Configure)
        configuration = self.scheduler.configuration()
        self.require_all_hosts()
        copier = self.scheduler if cold_copy else None
        self.baselines.save(name, copier, configuration, self.context.hosts.others)

    def require_all_hosts(self) -> None:
        if uninspected := self.context.hosts.uninspected:
            named = "; ".join(f"{host} ({why})" for host, why in sorted(uninspected.items()))
            raise HostsUninspected(
                f"could not inspect {named}, so nothing is known of job processes "
                "there; make ssh work, or give --remote-command"
            )


@contextmanager
def opened(
    request: Request, progress: Callable[[str], None] | None = None
) -> Iterator[OpenInstallation]:
    with signals.unwinding(), readable_errors():
        context = SchedulerContext(request, progress)
        name, plugin = registry.scheduler(request.scheduler, context.warn)
        with closing(plugin(context)) as scheduler:
            guards.check_named_server(scheduler.site, request)
            yield OpenInstallation(context, name, scheduler)


@contextmanager
def readable_errors() -> Iterator[None]:
    """Report an OSError, such as a full disk, as a failed reset and not as a bug."""
    try:
        yield
    except OSError as error:
        raise ResetFailed(str(error)) from error
