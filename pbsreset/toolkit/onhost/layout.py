"""How a plugin describes what its scheduler has on one host: the daemons, and the homes."""

import os
import signal
from typing import Any, Collection, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from pbsreset.toolkit.onhost.attributes import Identity, ProcessAttributes
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.service_managers import Invocation, Service


class Startup(NamedTuple):
    attributes: ProcessAttributes
    identity: Identity
    options: List[str]
    """Its command line, without the program."""
    environment: Optional[Dict[str, str]]
    """None if the process was unreadable."""
    service: Optional[Service]


def startup_from_json(row: Sequence[Any]) -> Startup:
    inherited, identity, options, environment, service = row
    had = ProcessAttributes(*inherited)
    # Make the pair a tuple again: as the list that JSON gives, it would equal no process's.
    had = had._replace(policy=(had.policy[0], had.policy[1]))
    return Startup(had, Identity(*identity), options, environment, service and Service(*service))


class Daemon(NamedTuple):
    command: Sequence[str] = ()
    """Puts it in the background and returns. Without one, its parent is restarted to start it."""
    parent: str = ""
    """The daemon that starts it, and along with which it is stopped."""
    log: str = ""
    """A file, or a folder whose newest file counts."""
    pid_file: str = ""
    stale_files: Sequence[str] = ()
    """Removed before it is started."""
    stop_signal: int = signal.SIGKILL
    """Any other than SIGKILL gets a few seconds to work."""
    orphan_signal: int = 0
    """Tried first when it is stopped because its parent has died."""
    needs_all_processes: bool = False
    """Whether it is frozen as soon as any of its processes is, and not only its main one."""
    is_helper: bool = False
    """A helper is short-lived. It is stopped with the rest, but never reported or woken."""
    program: str = ""
    """The file that it runs, if `command` does not begin with that."""
    options: str = ""
    """All that it takes, as for getopt. Those that it ran with are added to `command`."""
    one_time_options: str = ""
    """Option letters that a restart leaves out: they clear state, or keep it in the foreground."""
    recovery_options: Sequence[str] = ()
    """Those in `command` that make it take up its saved settings. Its unit of systemd gets them
    too if it was found dead, when no journal has those settings."""
    changes_user: bool = False
    """Whether it is started as the layout's user, and becomes another by itself."""
    long_options: Sequence[str] = ()
    """Like `options`, such as "conf=" for --conf with a value."""
    is_model: bool = True
    """False if it changes its own umask, limits or variables, so no dead daemon may copy them."""
    host_name: str = ""
    hosts_file: str = ""
    """With both, it runs in namespaces where the first is its name and the second /etc/hosts."""


class Home(NamedTuple):
    """A folder of the scheduler's. All other fields are relative to `path`."""

    path: str
    landmarks: Sequence[Sequence[str]] = ()
    """It is recognisably a home if it holds one name out of each group."""
    can_be_made: bool = False
    """Whether a wipe also works when it is empty or missing."""
    log_folders: Sequence[str] = ()
    log_files: Sequence[str] = ()
    core_files: Sequence[str] = ()
    """These three are glob patterns."""
    archive_prefix: str = ""
    emptied: Sequence[str] = ()
    """Folders that a wipe empties. An empty name is the home itself."""
    stripped: Sequence[str] = ()
    """Folders that lose their files in a wipe, but keep their subfolders and those in `kept`."""
    kept: Sequence[str] = ()
    set_aside: bool = False
    """Keep a copy for a rollback, although it has no `emptied`: the plugin clears it itself."""
    own_names: Sequence[str] = ()
    """If other programs share the folder, patterns of the only names that are set aside."""
    new_bytes: int = 1 << 20
    """The room that a new home takes."""
    job_output: Sequence[str] = ()
    """Glob patterns of jobs' output, named JOB.SUFFIX, which is cut if it fills the disk."""
    shared_folders: Sequence[Tuple[str, Sequence[str]]] = ()
    """Folders, each with patterns of the names that are the scheduler's. A pattern that ends in a
    slash matches only folders. Every other file there is the site's, and is never deleted."""
    settings: Sequence[str] = ()
    """Glob patterns of the configuration files that a wipe replaces. The archive gets a copy."""
    job_spool: str = ""
    """The folder in which a job's output lies until the job ends."""
    job_record: str = ""
    """The file that exists while this host holds a job, with %s in the place of JOB."""

    def holds_job_of(self, output: str) -> bool:
        """Whether this output file belongs to a job that the host has not finished with."""
        folder, name = os.path.split(os.path.relpath(output, self.path))
        record = self.job_record.replace("%s", os.path.splitext(name)[0])
        return folder == self.job_spool and os.path.isfile(os.path.join(self.path, record))


class Layout:
    """Made afresh on each host for each call, so it sees that host's files as they are now."""

    process_names: Collection[str] = ()
    """Only processes of these names are shown to `identify`."""
    job_supervisors: Collection[str] = ()
    """The names of the scheduler's other processes that no daemon is the parent of."""
    job_variable = ""
    home_name = "the home"
    homes: Sequence[Home] = ()
    programs: Sequence[str] = ()
    """What must be runnable, and outlive the homes, for a wipe to succeed."""
    environment: Dict[str, str]
    user: Optional[str] = None
    """A daemon of which nothing is known is started with that environment, as this user."""
    start_scripts: Collection[str] = ()
    """The file names of scripts with which a unit of systemd may start the daemons."""
    startups: Mapping[str, Startup] = {}
    """How the daemons ran when they were stopped. The toolkit fills it in."""

    def daemon(self, name: str) -> Daemon:
        raise NotImplementedError

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        """The daemons that should run on this host, given its processes."""
        raise NotImplementedError

    def identify(self, process: Process) -> Optional[str]:
        """The daemon of this installation that the process is, or is a fork of."""
        raise NotImplementedError

    def unreadable_name(self, process: Process) -> Optional[str]:
        """The daemon that a process would be, by its name and arguments, if it were ours.

        Asked if `identify` gave none. If the process `is_unreadable`, its daemon's pid file or its
        parent then decides.
        """
        return None

    def may_be_main(self, name: str, process: Process) -> bool:
        """Whether a process that no pid file names can be the daemon itself, and not a fork."""
        return True

    def options_again(self, name: str, options: Sequence[str]) -> List[str]:
        """Those of the options that it ran with which are to be added to its command."""
        import getopt  # Imported late: only a restart needs it.

        daemon = self.daemon(name)
        try:
            pairs, _ = getopt.gnu_getopt(list(options), daemon.options, list(daemon.long_options))
        except getopt.GetoptError as error:
            if not daemon.options:
                return []
            raise OSError(f"its command line cannot be repeated: {error}") from None
        words = []
        for flag, value in pairs:
            if flag[1] not in daemon.one_time_options and flag not in daemon.command:
                has_value = flag[1] + ":" in daemon.options or flag[2:] + "=" in daemon.long_options
                words += [flag, value] if has_value else [flag]
        return words

    def environment_again(self, earlier: Dict[str, str]) -> Dict[str, str]:
        """The environment for a daemon that ran with this one."""
        return earlier

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        """Whether a daemon with this environment would be this installation's."""
        return True

    def is_started_by(self, name: str, invocation: Invocation) -> bool:
        """Whether a service that runs a dead daemon's program would start this very daemon."""
        return self.is_chosen_by(invocation.environment)

    def configuration_files(self) -> List[str]:
        """The names of the files that a baseline covers. They need not exist."""
        return []

    def path_of(self, name: str) -> str:
        """Where a configuration file is. A name that is not a full path suits any machine."""
        return os.path.join(self.homes[0].path, name)

    def changed_files(self) -> List[str]:
        """The paths of the files that a cold route may write, besides those in the homes."""
        return [self.path_of(name) for name in self.configuration_files()]

    def other_logs(self) -> Dict[str, str]:
        """Logs that the homes' patterns do not find, each with its path in an archive."""
        return {}

    def users_of_folders(self) -> Dict[str, str]:
        """The folders that a daemon uses as another user than root, each with that user."""
        return {}

    def munge_socket(self) -> Optional[str]:
        """That of a munged which the daemons need, and is none of them. Empty for the usual one."""
        return None

    def objection(self) -> Optional[str]:
        """A scheduler-specific reason why the homes must not be replaced."""
        return None

    def discard_jobs(self) -> None:
        """Before the homes are cleared, remove what jobs have left outside them."""
