"""What a scheduler plugin provides: a small protocol, and optional capabilities."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from pbsreset.errors import Refused
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Configuration, Job, Settings, SiteFacts
from pbsreset.results import Problem, Workload
from pbsreset.toolkit.onhost.marks import Mark


class Scheduler(Protocol):
    """Every method honours the request's `user` and `only`, is idempotent, and raises on failure.

    The class, or the module that loads it, also has `detect()`: whether this scheduler is
    installed here. That is called on every run, so it must be quick.
    """

    site: SiteFacts

    def __init__(self, context: SchedulerContext) -> None:
        """Read the installation's files. Raise Refused if there is no usable installation."""

    def other_hosts(self) -> Sequence[str]:
        """Execution hosts besides this one, as far as they can be known with the server down."""

    def look(self) -> Workload: ...

    def job_marks(self) -> dict[str, list[Mark]]:
        """For each host, the evidence that ties processes to jobs. Works with the daemons dead."""

    def health(self) -> Sequence[Problem]: ...

    def pause(self) -> None:
        """Stop whatever starts or submits jobs, calling `context.remember` first."""

    def resume(self, earlier: Settings) -> None:
        """Put back what was remembered, by this run or by one that was killed."""

    def cancel(self) -> None:
        """Delete jobs, history and reservations the ordinary way. Need not wait for them to go."""

    def close(self) -> None: ...


@runtime_checkable
class Force(Protocol):
    def force_cancel(self, kill: Callable[[], None]) -> None:
        """Delete the jobs without waiting for them. Call `kill` when their processes should die."""


@runtime_checkable
class Repair(Protocol):
    def repair(self) -> Sequence[str]:
        """Wake frozen daemons, start dead ones, wait for the server, and say what was done."""


@runtime_checkable
class Canary(Protocol):
    def run_canary(self) -> None:
        """Run a job as an ordinary user and remove every trace of it, or raise Unhealthy."""


@runtime_checkable
class Rebuild(Protocol):
    """The parts of a cold route. Each covers every reachable host."""

    def check_rebuild(self, kept: Sequence[str]) -> None:
        """Raise Refused unless the folder really is a home, and a wipe would spare `kept`."""

    def describe(self) -> str:
        """The configuration, as text for people: as much of it as can still be read."""

    def stop(self) -> None: ...

    def log_files(self) -> dict[str, dict[str, str]]:
        """For each host, the path of every log and core file, and its path in an archive."""

    def rebuild(self) -> None:
        """Replace the home with a new one, and clear what killed jobs left outside it."""

    def start(self) -> None:
        """Start the daemons that are not running, and wait for the server to answer."""


@runtime_checkable
class Purge(Protocol):
    """Removal in a time that does not depend on the load. It keeps configuration and logs."""

    def check_purge(self) -> None:
        """Raise Refused unless the jobs can be dropped and the daemons started again."""

    def stop_for_purge(self) -> None:
        """Call `context.remember` so that `resume` starts the daemons again, then kill them."""

    def purge(self) -> None:
        """Drop the stored jobs, history and reservations, and what killed jobs left on hosts."""

    def start(self) -> None:
        """Start the daemons that were stopped, and wait for the server to answer."""


@runtime_checkable
class Configure(Protocol):
    def configuration(self) -> Configuration: ...

    def drift(self, wanted: Configuration) -> Sequence[object]:
        """One item for each difference: a readable line, or an object whose `str` is one."""

    def configure(self, wanted: Configuration) -> None:
        """Bring the running, empty system to `wanted`. That includes undoing what `pause` set."""


@runtime_checkable
class Restore(Protocol):
    def save_copy(self, file: Path) -> bool:
        """Write a cold copy of the running home, without jobs or logs. False if it cannot."""

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        """Like `rebuild`, but from the copy."""


@runtime_checkable
class ListJobs(Protocol):
    """A scheduler with this capability never touches a job for which `request.spares` is true."""

    def list_jobs(self) -> Sequence[Job]:
        """The jobs, history and reservations in scope. An array may be listed as one job."""


@runtime_checkable
class TagJobs(Protocol):
    """Together with ListJobs, it lets a test run tell its own jobs from all others."""

    def tag_variables(self, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
        """What to set in this environment, so that its jobs have the tag in `Job.tagged_with`.

        A tag is `pbsreset-` and hexadecimal digits. It replaces any that the environment has
        inherited, and must not change how a job runs.
        """


class JobOutput(NamedTuple):
    job: str
    uid: int
    """The job's user. A job can name any file as its output, so only this user's are shown."""
    patterns: Sequence[str]
    """Glob patterns for where its output and errors may be on this host."""


@runtime_checkable
class FindOutput(Protocol):
    """Lets the report of a failed test show the end of its jobs' output."""

    def job_outputs(self) -> Sequence[JobOutput]:
        """Of the jobs in scope, oldest first."""


ENDINGS = ("timeout", "node-fail", "preempted", "out-of-memory")


@runtime_checkable
class EndJobs(Protocol):
    def end_job(self, job: str, how: str, grace: float) -> None:
        """Make a running job end in one of the ENDINGS, and return once the commands show it so.

        Processes that were asked to end are killed after `grace` seconds. Other jobs go on.
        """


CAPABILITIES: dict[type, str] = {
    Force: "forced removal",
    Repair: "repair",
    Canary: "canary jobs",
    Rebuild: "wipes",
    Purge: "purges",
    Configure: "baselines",
    Restore: "restoring a cold copy",
    ListJobs: "sparing chosen jobs",
    TagJobs: "tagging a test run's jobs",
    EndJobs: "making a job end in a chosen way",
}


def require(capability: type, present: frozenset[type], scheduler: str) -> None:
    if capability not in present:
        raise Refused(f"{scheduler} does not support {CAPABILITIES[capability]} yet")


@runtime_checkable
class TellAge(Protocol):
    """Both return names such as "job 12". `moment` is in seconds since 1970."""

    def older_than(self, moment: float) -> Sequence[str]:
        """The jobs, history and reservations in scope that were made before then.

        Called just after a `look` that found some, so it may answer from what that saw.
        """

    def stored_before(self, moment: float) -> Sequence[str]:
        """The same as far as the files tell, when the server does not answer."""


@runtime_checkable
class DormantHosts(Protocol):
    def dormant_hosts(self) -> Sequence[str]:
        """Execution hosts that are switched off, or yet to be made. Called after `other_hosts`.

        They are a sign of production, and are not visited.
        """


@runtime_checkable
class Disarm(Protocol):
    def disarm(self) -> None:
        """Call off what waits for the jobs to end, such as a reboot. `pause` must do so too."""
