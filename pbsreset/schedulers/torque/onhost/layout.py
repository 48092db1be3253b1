"""Torque's daemons and home on one host, and the files that a new installation has."""

import os
import re
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Dict, Iterator, List, Optional, Set

from pbsreset.schedulers.torque.onhost import jobs
from pbsreset.toolkit.onhost import cgroups, file_records, files, home, logs, processes
from pbsreset.toolkit.onhost.census import pid_in
from pbsreset.toolkit.onhost.home import site_files
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.service_managers import Invocation

MOM_CONFIG, SCHEDULER_LOCK = "mom_priv/config", "sched_priv/sched.lock"
LAUNCHERS, NODE_PORTS, OWN_SCHEDULER = ".launchers", "node_ports", "copy/pbs_sched"
"""A private Torque has a folder, named as its home with this ending, and in it those files."""
NEEDED_FILES = ("server_name", "pbs_environment")
"""Torque does not run without these, so no route removes them."""
_LOGS = {f"pbs_{name}": f"{name}_logs" for name in ("server", "sched", "mom")}
_LOGS["trqauthd"] = "client_logs"
_LOCKS = {"pbs_mom": "mom_priv/mom.lock", "pbs_sched": SCHEDULER_LOCK}
_LOCKS["pbs_server"] = "server_priv/server.lock"
_ALIASES = {"qserverd": "pbs_server", "qschedd": "pbs_sched", "qnoded": "pbs_mom"}
_OPTIONS = {
    "pbs_server": "A:a:cd:DeFfhH:L:l:mM:nPp:R:S:t:uv-:",
    "pbs_mom": "a:A:c:C:d:DfFhH:l:L:mM:pPqrR:s:S:vwx-:",
    "pbs_sched": "L:S:R:d:p:c:a:-:",
    "trqauthd": "DdFn",
}
# Options that a restart leaves out: they keep the daemon in the foreground, or apply to one start
# only.
_ONE_TIME = {"pbs_server": "DFaftP", "pbs_mom": "DFPqr", "trqauthd": "DF"}
# Options that name a log file.
_LOG_OPTIONS = {"pbs_server": "AL", "pbs_mom": "L", "pbs_sched": "Lp"}
_PRIVATE_FOLDERS = ["server_priv", "mom_priv", "sched_priv"]
_RECORD_FOLDERS = ("mom_priv/jobs", "server_priv/jobs", "server_priv/arrays", "server_priv/queues")
# The files that Torque reads in its private folders.
_SETTINGS = {
    "mom_priv": "config mom.layout prologue prologue.parallel prologue.user prologue.user.parallel "
    "epilogue epilogue.parallel epilogue.precancel epilogue.user epilogue.user.parallel",
    "sched_priv": "dedicated_time holidays resource_group sched_config",
}
_SETTINGS_FILES = [f"{folder}/{name}" for folder in _SETTINGS for name in _SETTINGS[folder].split()]
# What the daemons keep for themselves. Any other file in these folders is the site's.
_OWN_STATE = {
    "aux": "[0-9]*",
    "checkpoint": "*.CK",
    "mom_priv": "jobs mom.lock mom[0-9]*.lock",
    "sched_priv": "accounting sched.lock usage",
    "server_priv": "accounting acl_groups acl_hosts acl_svr acl_users arrays bad_job_state "
    "credentials disallowed_types hostlist jobs node_usage queues server.lock "
    + " ".join(
        name + ending
        for name in (
            "serverdb",
            "tracking",
            "nodes",
            "node_status",
            "node_power_state",
            "node_note",
        )
        for ending in ("", ".new", ".tmp")
    ),
    "spool": "rcperr.*",
    "undelivered": "",
}
_HOME = Home(
    "",
    landmarks=[["server_name"], ["pbs_environment"], ["spool"], _PRIVATE_FOLDERS],
    log_folders=[*_LOGS.values(), "job_logs", "*_priv/accounting"],
    core_files=["core*", "*_priv/core*"],
    emptied=["aux", "checkpoint", "spool", "undelivered"],
    stripped=[*_PRIVATE_FOLDERS, *_RECORD_FOLDERS],
    kept=[MOM_CONFIG, "mom_priv/mom.layout", SCHEDULER_LOCK],
    job_output=["spool/*.OU", "spool/*.ER", "undelivered/*.OU", "undelivered/*.ER"],
    job_spool="spool",
    job_record="mom_priv/jobs/%s.JB",
    shared_folders=[
        (folder, [*names.split(), *_SETTINGS.get(folder, "").split(), "*.pbsreset"])
        for folder, names in _OWN_STATE.items()
    ],
    settings=["torque.cfg", "server_priv/nodes", *_SETTINGS_FILES],
)
# Matches logs in the private folders: Torque's own, a site's usual names, and any log or core file
# whose move to an archive was interrupted. Daily logs match in any folder, since a MoM can be told
# to keep them anywhere.
_LOG = re.compile(
    r"\w+/accounting/.*|sched_priv/sched_out|.*/\d{8}(\.[^/]+)?"
    r"|.*[/._-]logs?([.-]\d+)?(\.gz)?(/.*)?|.*\.leaving-for-.*"
)
# The names of the libraries that a program needs come early in its file.
_HEAD_BYTES = 1 << 20

# What Torque 6.1.3 installs, less the comments and the options that are off.
_SCHEDULER_FILES = {
    "sched_priv/sched_config": (
        "by_queue: true all\nhelp_starving_jobs: true all\nsort_queues: true all\n"
        "sort_by: shortest_job_first all\nlog_filter: 256\ndedicated_prefix: ded\n"
        "max_starve: 24:00:00\nhalf_life: 24:00:00\nunknown_shares: 10\nsync_time: 1:00:00\n"
    ),
    **{f"sched_priv/{name}": "" for name in ("dedicated_time", "holidays", "resource_group")},
}


def is_torques(program: str) -> bool:
    """Whether it is a binary linked to Torque's library. It is only read."""
    with suppress(OSError), open(program, "rb") as file:
        head = file.read(_HEAD_BYTES)
        return head.startswith(b"\x7fELF") and b"\0libtorque.so" in head
    return False


def is_setting(name: str) -> bool:
    """Whether Torque itself reads the file that has this path in the home."""
    return name in (*NEEDED_FILES, "torque.cfg", *_SETTINGS_FILES)


def is_configuration(name: str) -> bool:
    """Whether a baseline may hold the file: a setting, or a site's script in a private folder."""
    folder, _, rest = name.partition("/")
    if folder not in _PRIVATE_FOLDERS or not rest:
        return is_setting(name)
    entry = rest.partition("/")[0]
    is_state = any(fnmatchcase(entry, own) for own in _OWN_STATE[folder].split())
    return not (is_state or _LOG.fullmatch(name))


class TorqueLayout(Layout):
    process_names = frozenset([*_LOGS, *_ALIASES])
    job_variable = "PBS_JOBID"
    start_scripts = frozenset(_LOGS)

    def __init__(self, home: str, sbin: str, roles: List[str]) -> None:
        """`roles` names the daemons that this host may need."""
        self.home, self.sbin = home, sbin
        self.is_private = os.path.isdir(home + LAUNCHERS)
        # A private Torque only borrows the machine's trqauthd.
        self._roles = [name for name in roles if not (self.is_private and name == "trqauthd")]
        self.homes = [_HOME._replace(path=home)]
        # Pass on only these. Others, such as PBS_DEFAULT and PBSDEBUG, change what a daemon does.
        kept = os.environ.keys() & {"PATH", "LD_LIBRARY_PATH"}
        self.environment = {name: os.environ[name] for name in kept}

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        """No file lists the daemons. One that a host can do without counts if it has run here."""
        rivals = [pid for pid, one in everyone.items() if one.name in ("maui", "moab")]
        has_rival = any(
            processes.owner(pid) == 0 and not processes.in_container(pid) for pid in rivals
        )
        needed = {
            "trqauthd": "pbs_server" in self._roles or os.path.exists(f"{self.home}/client_logs"),
            "pbs_sched": not has_rival and os.path.exists(f"{self.home}/{SCHEDULER_LOCK}"),
        }
        return [name for name in self._roles if needed.get(name, True)]

    def daemon(self, name: str) -> Daemon:
        # With -p a MoM takes over the jobs that still run, instead of giving them up.
        folder = self.home + LAUNCHERS if self.is_private else self.sbin
        command = [f"{folder}/{name}", *(["-p"] if name == "pbs_mom" else [])]
        pid_file = f"{self.home}/{_LOCKS[name]}" if name in _LOCKS else ""
        return Daemon(
            command,
            log=f"{self.home}/{_LOGS[name]}",
            pid_file=pid_file,
            options=_OPTIONS[name],
            one_time_options=_ONE_TIME.get(name, ""),
        )

    def identify(self, process: Process) -> Optional[str]:
        name, pid = _ALIASES.get(process.name, process.name), process.pid
        programs = [f"{self.sbin}/{name}", f"{self.home}{LAUNCHERS}/{OWN_SCHEDULER}"]
        is_ours = processes.link(pid, "exe") in set(map(os.path.realpath, programs))
        # Identify an unreadable trqauthd by its name: it has no pid file, and a host runs only one.
        is_ours = is_ours or (name == "trqauthd" and processes.is_unreadable(pid))
        # Without root, identify it by name alone: an ordinary user can neither inspect nor signal
        # it.
        is_ours = os.geteuid() != 0 or (is_ours and self._has_our_home(pid))
        return name if is_ours and processes.owner(pid) == 0 else None

    def unreadable_name(self, process: Process) -> Optional[str]:
        name = _ALIASES.get(process.name, process.name)
        is_possible = self._has_our_home(process.pid) and processes.owner(process.pid) == 0
        return name if is_possible else None

    def is_started_by(self, name: str, invocation: Invocation) -> bool:
        return self._is_our_home(invocation.option("-d"))

    def _has_our_home(self, pid: int) -> bool:
        return self._is_our_home(processes.option(pid, "-d"))

    def _is_our_home(self, given: Optional[str]) -> bool:
        home = given or ("/" if self.is_private else self.home)
        return os.path.realpath(home) == os.path.realpath(self.home)

    def mom_ports(self) -> Dict[str, str]:
        """A private Torque's, as a node's attributes. Empty for the standard ones."""
        ports = files.text(f"{self.home}{LAUNCHERS}/{NODE_PORTS}").split()
        return dict(zip(("mom_service_port", "mom_manager_port"), ports))

    def may_be_main(self, name: str, process: Process) -> bool:
        return name == "pbs_server" or pid_in(self.daemon(name).pid_file) is None

    def other_logs(self) -> Dict[str, str]:
        chosen = self._chosen_logs()
        return {
            path: name
            for path, name in logs.files_under(self.home, _PRIVATE_FOLDERS).items()
            # A log that has grown too large gets a number after its name.
            if (_LOG.fullmatch(name) or chosen & {name, re.sub(r"\.\d+$", "", name)})
            and not name.startswith(_RECORD_FOLDERS)
        }

    def _chosen_logs(self) -> Set[str]:
        """The logs named in the daemons' options, as they run or ran, by their path in the home."""
        found = set()
        for name, letters in _LOG_OPTIONS.items():
            lock = f"{self.home}/{_LOCKS[name]}"
            pid = pid_in(lock)
            words = processes.arguments(pid) if pid else []
            words += self.startups[name].options if name in self.startups else []
            for word, following in zip(words, [*words[1:], ""]):
                if re.match(f"-[{letters}]", word):
                    path = os.path.join(os.path.dirname(lock), word[2:] or following)
                    found.add(os.path.relpath(os.path.realpath(path), os.path.realpath(self.home)))
        return found

    def configuration_files(self) -> List[str]:
        """The settings, and the site's scripts that they name, such as a $node_check_script."""
        settings = [name for name in _SETTINGS_FILES if os.path.lexists(f"{self.home}/{name}")]
        texts = file_records.read({name: f"{self.home}/{name}" for name in settings}).values()
        words = {word for one in texts for word in re.findall(r"[\w.+-]+", one.get("content", ""))}
        scripts = [name for name in site_files(self).values() if os.path.basename(name) in words]
        names = [*settings, *filter(is_configuration, scripts)]
        return [*NEEDED_FILES, "torque.cfg", *sorted(names)]

    def objection(self) -> Optional[str]:
        if {"pbs_version", "datastore"} & set(files.names(self.home)):
            return f"{self.home} holds files of OpenPBS or PBS Professional"
        strangers = [f"{self.sbin}/{name}" for name in self._roles if name != "pbs_sched"]
        strangers = [program for program in strangers if not is_torques(program)]
        return f"{strangers[0]} is missing or is not Torque's" if strangers else None

    def mom_options(self, name: str) -> List[str]:
        config = files.text(f"{self.home}/{MOM_CONFIG}")
        return re.findall(rf"^[ \t]*\${name}[ \t]+(\S+)", config, re.M | re.I)

    def discard_jobs(self) -> None:
        # Remove each job's cgroups and $TMPDIR: numbers start again, and a new job would get them.
        ids = [mark.job for mark in jobs.recorded(self.home).values()]
        cgroups.remove_empty(f"/torque/{job}" for job in ids)
        for folder in filter(os.path.isabs, self.mom_options("tmpdir")):
            files.remove(*(f"{folder}/{job}" for job in ids))


def scheduler_files(layout: TorqueLayout) -> Dict[str, str]:
    """The text of each. Empty on a host without pbs_sched."""
    has_folder = os.path.isdir(f"{layout.home}/sched_priv")
    return _SCHEDULER_FILES if has_folder and is_torques(f"{layout.sbin}/pbs_sched") else {}


def reinstall(layout: TorqueLayout) -> int:
    """Remove all jobs and configuration, and return the number of processors. No daemon may run."""
    cause = home.objection(layout, [])
    if cause:
        raise OSError(f"will not empty {layout.home}: {cause}")
    wiring = "".join(f"$pbsserver {server}\n" for server in layout.mom_options("pbsserver"))
    home.clear(layout)
    texts = {MOM_CONFIG: wiring} if wiring else {}
    if scheduler_files(layout):
        texts.update({**_SCHEDULER_FILES, SCHEDULER_LOCK: ""})
    files.remove(*(f"{layout.home}/{name}" for name in {"torque.cfg", MOM_CONFIG} - set(texts)))
    for name, text in texts.items():
        files.write(f"{layout.home}/{name}", os.fsencode(text), 0o644)
    return os.cpu_count() or 1


@contextmanager
def site_files_set_aside(layout: TorqueLayout) -> Iterator[None]:
    """Keep the site's files in a subfolder, since `-t create` deletes each file in server_priv.

    After a failure they stay there, as the server may yet begin to delete. The old home has them
    in their place, and the next rebuild takes them out.
    """
    folder = os.path.join(os.path.normpath(layout.home), "server_priv")
    aside = os.path.join(folder, "set-aside-by-pbsreset")
    os.makedirs(aside, mode=0o700, exist_ok=True)
    for path in list(home.site_entries(layout.homes[0])):
        if os.path.dirname(path) == folder and not os.path.isdir(path):
            os.rename(path, os.path.join(aside, os.path.basename(path)))
    yield
    for name in files.names(aside):
        os.rename(os.path.join(aside, name), os.path.join(folder, name))
    os.rmdir(aside)
