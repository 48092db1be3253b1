"""OpenPBS's daemons and homes on one host."""

import os
import signal
from typing import Dict, Iterable, List, Optional

from pbsreset.schedulers.openpbs.onhost import conf, further_moms, jobs
from pbsreset.toolkit.onhost import daemon_control, files, processes, procfs, short_pauses
from pbsreset.toolkit.onhost.census import vouches_for
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process, user_name
from pbsreset.toolkit.onhost.service_managers import Invocation

# Holds the home, in the environment of daemons that may not have changed to it yet.
_STARTED_FOR = "PBSRESET_STARTED_FOR"
_MONITOR = "pbs_ds_monitor"
_LOCKS = {"comm": "server_priv", "mom": "mom_priv", "sched": "sched_priv", "server": "server_priv"}
_ALIASES = {"pbs_server.bin": "pbs_server", "postgres": "datastore", "postmaster": "datastore"}
# Apply the limits in PBS_EXEC/lib/init.d, as the init script does. Jobs inherit the MoM's.
_WITH_LIMITS = '[ -f "$0" ] && . "$0" 2>/dev/null; exec "$@"'
_OPTIONS = {
    "comm": "r:t:e:N",
    "mom": "d:c:M:mNS:R:lL:a:xC:prs:n:Q:",
    "sched": "lL:NI:d:p:c:nt:",
    "server": "A:a:Cd:e:F:p:t:lL:M:NR:g:G:s:P:",
}
# Options that a restart leaves out: they keep the daemon in the foreground, or apply to one start
# only.
_ONE_TIME = {"comm": "N", "mom": "Npr", "sched": "N", "server": "NCaet"}
# Match logs by their date too, since a further scheduler's folders can have any name.
_DAY = "[0-9]" * 8
# What PBS makes in these folders, or a baseline covers. Anything else there is the site's own.
_HOOK_FILES = "*.HK *.PY *.CF *.RJ *.BD *.TR resourcedef hook_data tmp"
_OWN_NAMES = {
    "": "aux checkpoint datastore pbs_environment pbs_version pgsql pgsql.forupgrade spool "
    "undelivered mom_priv server_priv sched_priv sched_priv_*/ *_logs*/",
    "aux": "[0-9]*",
    "checkpoint": "*.CK *.CK.old",
    "mom_priv": "config config.d epilogue hooks jobs mom.lock* prologue vnodemap vnodemap.new",
    "mom_priv/hooks": _HOOK_FILES,
    "sched_priv": "dedicated_time holidays resource_group sched.lock* sched_config sched_formula "
    "sched_out* usage usage.bak",
    "server_priv": "accounting comm.lock* db_password db_svrhost* db_user hooks jobs license.fo "
    "prov_tracking resourcedef sched_formula secondary_active server.lock* svrlive topology "
    "tracking usedlic users",
    "server_priv/hooks": _HOOK_FILES,
    "spool": "db_errfile_* db_start.log idle_touch idledir pbs_ds_monitor_errfile "
    "pbs_install_db_schema rcperr.* stonith_out_err_fl_* tmp_inst_*",
    "undelivered": "",
}
_OWN_NAMES["sched_priv_*"] = _OWN_NAMES["sched_priv"]
HOME = Home(
    "",
    landmarks=[("server_priv", "mom_priv", "sched_priv"), ("pbs_environment", "pbs_version")],
    can_be_made=True,
    log_folders=["*_logs*", "server_priv/accounting", "datastore/log", "datastore/pg_log"],
    log_files=[
        *(f"{folder}/{_DAY}*" for folder in ("*_logs*", "*/accounting")),
        *(f"*/{name}" for name in (_DAY, f"{_DAY}.leaving-for-*", "sched_out*")),
        "*_logs*.t[ag][rz]*",
    ],
    core_files=["*_priv*/core*", "datastore/core*"],
    emptied=[""],
    # A new datastore takes 60 MB, and its first write-ahead segments 32 MB more.
    new_bytes=100 << 20,
    job_output=[f"{folder}/*.{end}" for folder in ("spool", "undelivered") for end in ("OU", "ER")],
    job_spool="spool",
    job_record="mom_priv/jobs/%s.JB",
    shared_folders=[
        (folder, [*names.split(), "*.pbsreset"]) for folder, names in _OWN_NAMES.items()
    ],
    settings=[
        *("pbs_environment", "datastore/*.conf", "*_priv/hooks/*.[CP][FY]"),
        *(f"mom_priv/{name}" for name in ("config", "config.d/*", "prologue", "epilogue")),
        *(f"sched_priv*/{name}" for name in ("sched_config", "resource_group", "holidays")),
        "sched_priv*/dedicated_time",
    ],
)
_MOM_HOME = HOME._replace(new_bytes=1 << 20)


class PbsLayout(Layout):
    """A further scheduler is the daemon 'pbs_sched NAME', and a further MoM 'pbs_mom HOME'."""

    process_names = frozenset([*_ALIASES, _MONITOR, *(f"pbs_{name}" for name in _LOCKS)])
    job_variable = "PBS_JOBID"
    home_name = "PBS_HOME"
    start_scripts = ("pbs_init.d", "pbs")

    def __init__(self) -> None:
        self.conf = settings = conf.load()
        self.home, self.mom_home = settings.home, settings.mom_home
        self.homes = [(HOME if settings.starts("SERVER") else _MOM_HOME)._replace(path=self.home)]
        if self.mom_home != self.home:
            self.homes += [_MOM_HOME._replace(path=self.mom_home, archive_prefix="mom_home/")]
        self.environment = {**settings.client_environment(), _STARTED_FOR: self.home}
        self.short_pauses = short_pauses.library_for(
            settings.path, settings.path == "/etc/pbs.conf"
        )
        self._enabled = [f"pbs_{name}" for name in _LOCKS if settings.starts(name.upper())]
        programs = ["libexec/pbs_habitat", *(f"sbin/{name}" for name in self._enabled)]
        self.programs = [f"{settings.exec_dir}/{program}" for program in programs]

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        is_local = self.conf.starts("SERVER") and not self.conf.values.get("PBS_DATA_SERVICE_HOST")
        # No file asks for a further MoM, so expect those that this reset has stopped.
        further = [name for name in self.startups if name.startswith(further_moms.PREFIX)]
        return self._enabled + further + (["datastore"] if is_local else [])

    def moms(self, everyone: Iterable[Process]) -> Dict[str, str]:
        """The home of each MoM, dead or alive, by the daemon's name."""
        prefix = further_moms.PREFIX
        names = [prefix + home for home in further_moms.find(self.conf, everyone)]
        names += [name for name in self.startups if name.startswith(prefix)]
        return {"pbs_mom": self.mom_home, **{name: name[len(prefix) :] for name in sorted(names)}}

    def daemon(self, name: str) -> Daemon:
        datastore = f"{self.home}/datastore"
        if name == _MONITOR:
            return Daemon(parent="pbs_server", is_helper=True)
        if name == "datastore":
            return Daemon(
                parent="pbs_server",
                log=f"{datastore}/log",
                pid_file=f"{datastore}/postmaster.pid",
                # On this signal PostgreSQL frees its shared memory and flushes its log.
                stop_signal=signal.SIGQUIT,
                needs_all_processes=True,
            )
        program, _, instance = name.partition(" ")
        kind, home = program[len("pbs_") :], self.home
        if kind == "mom":
            home, instance = instance or self.mom_home, ""
        # With -p a MoM takes over the jobs that still run, instead of giving them up.
        has_jobs = kind == "mom" and self.conf.is_owner() and files.names(f"{home}/mom_priv/jobs")
        options = ["-I", instance] if instance else ["-p"] if has_jobs else []
        # Remove the datastore's locks: their pids may have been reused, and would block the start.
        locks = ["postmaster.pid", "pbs_dblock"] if kind == "server" else []
        library = self.short_pauses if kind in ("server", "mom") else None
        preloading = short_pauses.prefix(library, self.startups.get(name))
        return Daemon(
            [*self._selection(name), *preloading, *self._command(name), *options],
            program=f"{self.conf.exec_dir}/sbin/{program}",
            options=_OPTIONS[kind],
            one_time_options=_ONE_TIME[kind],
            log="" if instance else f"{home}/{kind}_logs",
            pid_file=f"{home}/{_LOCKS[kind]}{'_' if instance else ''}{instance}/{kind}.lock",
            stale_files=[f"{datastore}/{lock}" for lock in locks],
            changes_user=kind == "sched" and self._has_another_user_now(name),
        )

    def _has_another_user_now(self, scheduler: str) -> bool:
        """A scheduler runs only as the user in pbs.conf, which a baseline may have changed."""
        before = self.startups.get(scheduler)
        wanted = self.conf.values.get("PBS_DAEMON_SERVICE_USER") or "root"
        return before is not None and user_name(before.identity.user) != wanted

    def _selection(self, name: str) -> List[str]:
        """What makes a further MoM read its own pbs.conf in the place of ours."""
        if not name.startswith(further_moms.PREFIX):
            return []
        home, before = name[len(further_moms.PREFIX) :], self.startups.get(name)
        theirs = further_moms.find(self.conf, ()).get(home)
        if before and before.environment is not None:
            theirs = further_moms.with_environment(self.conf, home, before.environment)
        if not theirs:
            return []
        dropped = [f"--unset={key}" for key in self.conf.overrides]
        given = {**theirs.overrides, "PBS_CONF_FILE": theirs.path, _STARTED_FOR: home}
        return ["/usr/bin/env", *dropped, *map("=".join, given.items())]

    def _command(self, name: str) -> List[str]:
        folder, program = self.conf.exec_dir, name.partition(" ")[0]
        path, before = f"{folder}/sbin/{program}", self.startups.get(name)
        if before is None:
            return [
                "/bin/bash",
                "-c",
                _WITH_LIMITS,
                f"{self.conf.library_dir}/init.d/limits.{program}",
                path,
            ]
        # Run pbs_server.bin directly if the recorded environment already has the variables that its
        # wrapper script sets.
        is_prepared = "PGSQL_BIN" in (before.environment or {}) and os.path.exists(f"{path}.bin")
        return [f"{path}.bin" if is_prepared else path]

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        conf_file = environment.get("PBS_CONF_FILE") or "/etc/pbs.conf"
        return os.path.realpath(conf_file) == os.path.realpath(self.conf.path)

    def is_started_by(self, name: str, invocation: Invocation) -> bool:
        instance = invocation.option("-I") or "default"
        is_named = (name.partition(" ")[2] or "default") == instance
        return is_named and self.is_chosen_by(invocation.environment)

    def environment_again(self, earlier: Dict[str, str]) -> Dict[str, str]:
        # If the server's script is run again, take off what it appends, or that would grow.
        appended = f":{self.conf.exec_dir}/lib/:{self.conf.exec_dir}/lib64/"
        if "PGSQL_BIN" not in earlier and earlier.get("LD_LIBRARY_PATH", "").endswith(appended):
            earlier = {**earlier, "LD_LIBRARY_PATH": earlier["LD_LIBRARY_PATH"][: -len(appended)]}
        if not self.is_chosen_by(earlier):
            return {
                **self.environment,
                **earlier,
                "PBS_CONF_FILE": self.conf.path,
                **self.conf.overrides,
            }
        # Add what PBS's own parser would not take from the file, but nothing of the caller's.
        in_file = {
            key: value for key, value in self.conf.overrides.items() if key not in os.environ
        }
        return {**earlier, **in_file, _STARTED_FOR: self.home}

    def _name(self, process: Process) -> str:
        name = _ALIASES.get(process.name, process.name)
        instance = processes.option(process.pid, "-I") if name == "pbs_sched" else None
        return name if instance in (None, "default") else f"{name} {instance}"

    def _is_run_by_us(self, process: Process) -> bool:
        owner = processes.owner(process.pid)
        service_user = self.conf.values.get("PBS_DAEMON_SERVICE_USER")
        is_service = process.name == "pbs_sched" and user_name(owner) == service_user
        return owner in (0, os.geteuid()) or is_service

    def identify(self, process: Process) -> Optional[str]:
        name, pid = self._name(process), process.pid
        place = processes.link(pid, "cwd")
        if name == "datastore":
            place = place or os.path.realpath(processes.option(pid, "-D") or "/")
            return name if place == os.path.realpath(f"{self.home}/datastore") else None
        if not self._is_run_by_us(process):
            return None
        if place is None:
            # Identify it by name alone: an ordinary user can neither inspect nor signal it.
            return name if processes.is_alive(process) and not self.conf.is_owner() else None
        place = (name == _MONITOR and processes.link(pid, "fd/0")) or place
        if place.startswith((self.home + "/", self.mom_home + "/")):
            return name
        if name == "pbs_server" and (
            os.path.realpath(self.daemon(name).pid_file) in processes.open_files(pid)
        ):
            # It changes to its home only once its datastore has answered, and it lets go of the
            # lock while it forks into the background.
            return name
        if name == "pbs_mom" and further_moms.of_process(self.conf, process):
            return further_moms.PREFIX + os.path.dirname(place)
        environment = processes.raw_environment(pid)
        started_for = processes.variable(environment, _STARTED_FOR)
        if name == "pbs_mom" and started_for in self.moms(()).values():
            # It has not changed to its home yet.
            return name if started_for == self.mom_home else f"{further_moms.PREFIX}{started_for}"
        conf_file = processes.variable(environment, "PBS_CONF_FILE") or "/etc/pbs.conf"
        is_started_for_us = started_for == self.home
        return name if is_started_for_us or (" " in name and conf_file == self.conf.path) else None

    def unreadable_name(self, process: Process) -> Optional[str]:
        """The server becomes unreadable when it switches to a user to check their .rhosts."""
        name = self._name(process)
        if name != "datastore" and not self._is_run_by_us(process):
            return None
        for mom, home in self.moms(()).items() if name == "pbs_mom" else ():
            if vouches_for(f"{home}/mom_priv/mom.lock", process):
                return mom
        # If the home is missing, count the process as ours only if our server's port is in use.
        port = self.conf.values.get("PBS_BATCH_SERVICE_PORT", "15001")
        has_home = os.path.exists(f"{self.home}/server_priv")
        return name if has_home or (port.isdecimal() and procfs.is_listened_on(int(port))) else None

    def may_be_main(self, name: str, process: Process) -> bool:
        if name == "datastore":
            return "-D" in processes.arguments(process.pid)
        return process.pid == process.session

    def users_of_folders(self) -> Dict[str, str]:
        # A home that is missing has no user on record, and gets the usual one.
        user = files.text(f"{self.home}/server_priv/db_user").strip()
        is_local = "datastore" in self.expected({})
        return {f"{self.home}/datastore": user} if user and is_local else {}

    def munge_socket(self) -> Optional[str]:
        return "" if self.conf.values.get("PBS_AUTH_METHOD", "").lower() == "munge" else None

    def objection(self) -> Optional[str]:
        if self.conf.values.get("PBS_DATA_SERVICE_HOST"):
            return "the datastore is on another host (PBS_DATA_SERVICE_HOST)"
        losses = (files.would_be_lost([self.conf.path], home.path) for home in self.homes)
        return next(filter(None, losses), None)

    def path_of(self, name: str) -> str:
        if name == "pbs.conf":
            return self.conf.path
        return os.path.join(self.mom_home if name.startswith("mom_") else self.home, name)

    def changed_files(self) -> List[str]:
        return [self.conf.path]

    def discard_jobs(self) -> None:
        further = list(self.moms(()).values())[1:]
        jobs.discard_all([home for home in further if not further_moms.is_running(home)])


def running_moms(layout: PbsLayout) -> List[str]:
    return [name for name in daemon_control.running(layout) if name.startswith("pbs_mom")]


def start_further_moms(layout: PbsLayout, ports: List[str], seconds: float) -> List[str]:
    """Start those with these ports that are dead, and name them."""
    dead = [
        further_moms.PREFIX + home
        for home, settings in further_moms.find(layout.conf, ()).items()
        if further_moms.port(settings) in ports and not further_moms.is_running(home)
    ]
    if dead:
        daemon_control.start(layout, dead, seconds)
    return dead


def discard_jobs(layout: PbsLayout) -> None:
    layout.discard_jobs()
