"""One installation, opened for one call: its scheduler plugin, its lock, and what can be seen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from pbsreset.core import guards, lock, registry, signals
from pbsreset.core.baselines import Baselines
from pbsreset.core.health import Health
from pbsreset.core.job_processes import JobProcesses
from pbsreset.core.journal import Journal
from pbsreset.core.model import Request, Workload, named
from pbsreset.core.scheduler import CAPABILITIES, Configure, Scheduler, require
from pbsreset.core.session import Session
from pbsreset.errors import HostsUninspected, ResetFailed

# A server that hangs must leave time for a route that does without it.
_FIRST_ANSWER_SECONDS = 30.0


class Installation:
    def __init__(self, session: Session, name: str, scheduler: Scheduler) -> None:
        self.session = session
        self.name = name
        self.scheduler = scheduler
        self.site = scheduler.site
        self.capabilities = frozenset(kind for kind in CAPABILITIES if isinstance(scheduler, kind))
        self.processes = JobProcesses(session, scheduler)
        self.health = Health(session, scheduler)
        self.baselines = Baselines(self.site)

    def require(self, capability: type) -> None:
        require(capability, self.capabilities, self.name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock.exclusive(self.site.home, self.session):
            if self.site.privileged:
                self.session.journal = Journal.open(self.site.home)
            yield

    @contextmanager
    def impatient(self) -> Iterator[None]:
        deadline = self.session.deadline
        with deadline.limited(min(_FIRST_ANSWER_SECONDS, deadline.remaining() / 3)):
            yield

    def find_hosts(self, also: Sequence[str] = ()) -> list[str]:
        with self.impatient():
            hosts = sorted({*self.scheduler.other_hosts(), *self.session.journal.hosts, *also})
        self.session.journal.hosts = hosts
        self.session.hosts.include(hosts)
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
        self.baselines.save(name, copier, configuration, self.session.hosts.others)

    def require_all_hosts(self) -> None:
        if uninspected := self.session.hosts.uninspected:
            raise HostsUninspected(
                f"could not inspect {named(uninspected)}, so nothing is known of job processes "
                "there; make ssh work, or give --remote-command"
            )


@contextmanager
def opened(
    request: Request, progress: Callable[[str], None] | None = None
) -> Iterator[Installation]:
    with signals.unwinding(), readable_errors():
        session = Session(request, progress)
        name, plugin = registry.scheduler(request.scheduler, session.warn)
        with closing(plugin(session)) as scheduler:
            guards.check_named_server(scheduler.site, request)
            yield Installation(session, name, scheduler)


@contextmanager
def readable_errors() -> Iterator[None]:
    """A full disk or a missing file is a failure like any other, not a crash."""
    try:
        yield
    except OSError as error:
        raise ResetFailed(str(error)) from error
