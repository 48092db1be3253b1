"""Drives a Slurm through its own commands, without any of the product's code.

With SLURM_CONF set it uses that Slurm, as its owner. Otherwise it sets up this host's, as root.
"""

import os
import pwd
import re
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from pbsreset.testing.contract.lab import Job, Lab, is_alive, wait_until

SLOTS = 120
SITE_CONF = """\
ClusterName=lab
SlurmctldHost={host}
SlurmUser=slurm
StateSaveLocation=/var/spool/slurm/state
SlurmdSpoolDir=/var/spool/slurm/spool
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
NodeName={nodes} CPUs={slots}
PartitionName=debug Nodes=ALL Default=YES
"""
# A job that ignores SIGTERM is killed after this long, the least that Slurm allows.
_ADDED = "KillWait=5\nPartitionName=parked Nodes=ALL State=DOWN\n"
_STATES = {"RUNNING": "running", "SUSPENDED": "suspended", "COMPLETING": "exiting"}
_FINISHED = ("CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "TIMEOUT")
_FEATURES = {
    "arrays",
    "baselines",
    "canary",
    "escapees",
    "force",
    "history",
    "purge",
    "survivors",
    "wipe",
}
_SETTINGS = r"\b(?:Weight|AvailableFeatures|Comment)=.*|Reason=[^[\n]*|\b(?:DRAIN|DOWN)\b"


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or name


def set_up_host(lab, nodes):
    """What an administrator would do after installing the packages."""
    for folder in ("/var/spool/slurm/state", "/var/spool/slurm/spool", "/var/log/slurm"):
        os.makedirs(folder, exist_ok=True)
    shutil.chown("/var/spool/slurm/state", "slurm")
    lab.conf.write_text(SITE_CONF.format(host=lab.node, nodes=nodes, slots=SLOTS))
    lab.conf.with_name("cgroup.conf").write_text(cgroup_conf(lab))


def cgroup_conf(lab):
    is_new = lab.run(program("slurmd"), "-V").out.split()[1] >= "24.05"
    return f"CgroupPlugin={'disabled' if is_new else 'cgroup/v1'}\n"


class SlurmLab(Lab):
    scheduler = "slurm"

    def __init__(self):
        super().__init__()
        self.conf = Path(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"))
        self.node = socket.gethostname().partition(".")[0]
        self.environment["SLURM_CONF"] = str(self.conf)
        self.user = self.other_user = pwd.getpwuid(os.geteuid()).pw_name
        self.features = frozenset(_FEATURES)
        if os.geteuid() == 0:
            self.user, self.other_user = "alice", "bob"
            self.features |= {"two_users"}
            self.environment["PBSRESET_CANARY_USER"] = self.user
        if not self.conf.exists():
            set_up_host(self, self.node)
        self.home, self.nodes = Path(self.setting("StateSaveLocation")), [self.node]
        if "%n" in self.setting("SlurmdSpoolDir"):
            self.nodes = re.findall(r"^NodeName=(\S+)", self.conf.read_text(), re.M)
            self.node = self.nodes[0]
        self._slurmds = dict(
            zip(["slurmd", *(f"slurmd {one}" for one in self.nodes[1:])], self.nodes)
        )
        self._spools = self._for_each_node("SlurmdSpoolDir")
        self.spool = self._spools[0]
        self._pid_files = {
            "slurmctld": Path(self.setting("SlurmctldPidFile")),
            **dict(zip(self._slurmds, self._for_each_node("SlurmdPidFile"))),
        }
        self._database = self.conf.with_name("database") / "socket"
        self._is_changed, self._restorations = False, []
        self._users_with_history = set()
        # A private Slurm's jobs are known by this limit, so our own restarts have to keep it.
        self._locks = psutil.Process(self.pid("slurmd")).rlimit(psutil.RLIMIT_LOCKS)

    def setting(self, key):
        found = re.search(rf"^{key}=(.*)", self.conf.read_text(), re.M | re.I)
        return found and found[1]

    def _for_each_node(self, key):
        return [Path(self.setting(key).replace("%n", node)) for node in self.nodes]

    def _sql(self, statements):
        """Ask a private Slurm's database, if it has one, through MariaDB's own client."""
        if not self._database.parent.exists():
            return ""
        options = ["--no-defaults", f"--socket={self._database}", "--skip-column-names"]
        return self.run("mariadb", *options, "slurm", "-e", statements).out

    def _accounted(self):
        return self._sql("SELECT id_job FROM private_job_table").split()

    def slurm(self, name, *words, **options):
        return self.run(program(name), *words, **options).out

    def scontrol(self, *words):
        """For a change. The next test gets a slurmctld that has forgotten it."""
        self._is_changed = True
        return self.slurm("scontrol", *words)

    def write(self, name, text, mode=0o644):
        """A file beside slurm.conf, for the length of the test."""
        file, self._is_changed = self.conf.parent / name, True
        self._restorations.append((file, file.read_bytes() if file.exists() else None))
        file.write_text(text)
        file.chmod(mode)
        return file

    def configure(self, lines):
        """Add to slurm.conf for the length of the test, and start afresh."""
        self.write(self.conf.name, f"{self.conf.read_text()}{lines}\n")
        self.start_afresh()

    def open(self):
        if _ADDED not in self.conf.read_text():
            self.conf.write_text(self.conf.read_text() + _ADDED)
            self._is_changed = True
        self.remove_jobs()

    def remove_jobs(self):
        while self._restorations:
            file, content = self._restorations.pop()
            file.unlink(missing_ok=True) if content is None else file.write_bytes(content)
            self._is_changed = True
        is_sound = not self._is_changed and len(self.running()) == len(self._pid_files)
        if not is_sound or self._listed() or self.leftovers() or self._accounted():
            self.start_afresh()

    def start_afresh(self):
        self.kill(*self._pid_files)
        for process in self.stepds():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.kill_processes(f"{self.scratch}/job/")
        self._sql("DELETE FROM private_job_table; DELETE FROM private_step_table")
        for folder in (self.home, *self._spools):
            for path in folder.iterdir():
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        self.start_daemons()
        self._is_changed = False

    def start_daemons(self):
        if not self.setting("AuthInfo") and self.run("munge", "-n", check=False).code:
            os.makedirs("/run/munge", exist_ok=True)
            shutil.chown("/run/munge", "munge")
            seed = "--seed-file=/run/munge/seed"
            self.run(program("munged"), "--force", seed, user="munge")
        self.slurm("slurmctld")
        wait_until(lambda: not self.run(program("scontrol"), "ping", check=False).code, "slurmctld")
        for node in self.nodes:
            name = ["-N", node] if self.nodes[1:] else []
            self.run("prlimit", "--locks={}:{}".format(*self._locks), program("slurmd"), *name)
        wait_until(lambda: set(map(self.node_state, self.nodes)) == {"idle"}, "idle nodes")

    def node_state(self, node=None):
        return self.slurm("sinfo", "-hN", "-n", node or self.node, "-o", "%T").split()[0]

    def pid(self, daemon):
        with suppress(OSError, ValueError, psutil.Error):
            pid = int(self._pid_files[daemon].read_text())
            return (
                pid if is_alive(pid) and psutil.Process(pid).name() == daemon.split()[0] else None
            )
        return None

    def running(self):
        pids = filter(None, map(self.pid, self._pid_files))
        return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_STOPPED]

    def kill(self, *daemons):
        pids = list(filter(None, map(self.pid, daemons)))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(_has_threads, pids)), f"{daemons} to die")

    def stepds(self):
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                if process.info["name"] == "slurmstepd" and is_alive(process.pid):
                    # Root without CAP_SYS_PTRACE cannot look into one, but then has only one Slurm.
                    with suppress(psutil.AccessDenied):
                        if not process.cwd().startswith(tuple(self._folders())):
                            continue
                    if process.uids().real == os.geteuid():
                        found.append(process)
        return found

    def _folders(self):
        return [*map(str, self._spools), os.path.dirname(self.setting("SlurmdLogFile"))]

    def enqueue(self, script, count, user, state, array=None, options=()):
        words = ["--parsable", "-o", "/dev/null", *options]
        words += {"running": [], "queued": ["-p", "parked"], "held": ["--hold"]}[state]
        words += [f"--array=1-{array}"] if array else []
        text = f"#!/bin/sh\nexec /bin/sh {script}\n"
        return [self.slurm("sbatch", *words, user=user, stdin=text).strip() for _ in range(count)]

    def _listed(self):
        form = "JobID:|,State:|,UserName:|,Priority:"
        rows = [
            line.split("|") for line in self.slurm("squeue", "-ah", "-tall", "-O", form).split()
        ]
        return [Job(job, _word(state, float(rank)), user) for job, state, user, rank in rows]

    def pbsreset(self, *arguments, **options):
        self._is_changed |= "--baseline" in arguments
        if "--user" in arguments:
            self.let_history_stay(arguments[arguments.index("--user") + 1])
        if "wait" in arguments and "--canary" in arguments:
            self.let_history_stay(self.user, self.other_user)
        return super().pbsreset(*arguments, **options)

    def let_history_stay(self, *users):
        """Slurm cannot forget some jobs only, so those that a narrowed reset ends stay listed."""
        self._users_with_history.update(users)

    def jobs(self):
        return [
            job
            for job in self._listed()
            if job.state != "finished" or job.user not in self._users_with_history
        ]

    def leftovers(self):
        found = re.findall(r"ReservationName=\S+", self.slurm("scontrol", "show", "reservation"))
        found += self.slurm("strigger", "--get", "--noheader").splitlines()
        for pattern in ("*_[0-9]*.[0-9]*", "job[0-9]*"):
            found += [str(path) for spool in self._spools for path in spool.glob(pattern)]
        return found + [f"slurmstepd {process.pid}" for process in self.stepds()]

    def assert_empty(self):
        super().assert_empty()
        assert self._users_with_history or self._accounted() == []

    def configuration(self):
        partitions = sorted(self.slurm("scontrol", "-a", "-o", "show", "partition").splitlines())
        nodes = re.findall(_SETTINGS, self.slurm("scontrol", "show", "node"))
        config = self.slurm("scontrol", "show", "config")
        levels = re.findall(r"^(?:SlurmctldDebug|DebugFlags|MinJobAge|HASH_VAL) .*", config, re.M)
        files = [file.read_text() for file in sorted(self.conf.parent.glob("*.conf"))]
        return "\n".join([*partitions, *nodes, *levels, *files])

    def change_configuration(self):
        # A plain restart of slurmctld would lose both.
        self.scontrol("update", "partitionname=debug", "MaxTime=77")
        self.scontrol("update", f"nodename={self.node}", "Weight=7")

    def daemon_pids(self):
        """Without slurmctld, which has to be restarted to forget finished jobs."""
        return {name: pid for name in self._slurmds if (pid := self.pid(name))}

    def log_files(self):
        files = [Path(self.setting("SlurmctldLogFile")), *self._for_each_node("SlurmdLogFile")]
        return [file for file in files if file.exists()]


def _has_threads(pid):
    """A daemon whose first thread shows as dead may still hold its port."""
    with suppress(psutil.NoSuchProcess):
        return is_alive(pid) or psutil.Process(pid).num_threads() > 1
    return False


def _word(state, priority):
    if state == "PENDING":
        return "queued" if priority else "held"
    return "finished" if state in _FINISHED else _STATES.get(state, state)


LAB = SlurmLab
