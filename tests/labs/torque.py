"""Drives this host's Torque through its own commands, without any of the product's code."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from pbsreset.testing.contract.lab import FEATURES, Job, Lab, wait_until

DAEMONS = ["trqauthd", "pbs_server", "pbs_sched", "pbs_mom"]
_STATES = {
    "Q": "queued",
    "H": "held",
    "W": "waiting",
    "R": "running",
    "S": "suspended",
    "E": "exiting",
    "C": "finished",
}
_SLOTS = 500
# Without the first line a job's shell has a parent, whose death by SIGTERM ends the job at once.
_MOM_CONFIG = "$exec_with_exec true\n$usecp *:/ /\n"
_DEFAULTS = """\
create queue batch
set queue batch queue_type = Execution
set queue batch resources_default.walltime = 01:00:00
set queue batch resources_default.nodes = 1
set queue batch enabled = True
set queue batch started = True
set server scheduling = True
set server acl_hosts = {node}
set server default_queue = batch
set server log_events = 2047
set server mail_from = adm
set server node_check_rate = 150
set server tcp_timeout = 300
set server job_stat_rate = 300
set server poll_jobs = True
set server down_on_error = True
set server mom_job_sync = True
set server keep_completed = 300
set server moab_array_compatible = True
set server nppcu = 1
set server timeout_for_job_delete = 120
set server timeout_for_job_requeue = 120
set server note_append_on_error = True
"""


def find_prefix():
    """OpenPBS's commands may come first on PATH, but only Torque has a trqauthd."""
    folders = [*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/opt/torque/sbin"]
    found = [Path(folder) for folder in folders if Path(folder, "trqauthd").exists()]
    assert found, "put Torque's sbin on PATH"
    return found[0].resolve().parent


class TorqueLab(Lab):
    scheduler = "torque"
    features = frozenset(FEATURES.keys() - {"purge", "reservations"})
    user, other_user = "alice", "bob"

    def __init__(self):
        super().__init__()
        self.home = Path(os.environ.get("PBS_SERVER_HOME", "/var/spool/torque"))
        self.prefix = find_prefix()
        self.node = socket.gethostname()
        self.launchers = Path(f"{self.home}.launchers")
        self.is_private = self.launchers.exists()
        # A private Torque shares its trqauthd.
        self.daemons = DAEMONS[1:] if self.is_private else DAEMONS

    def torque(self, name, *arguments, **options):
        folders = [self.launchers, self.prefix / "sbin", self.prefix / "bin"]
        program = next(folder / name for folder in folders if (folder / name).exists())
        return self.run(program, *arguments, **options)

    def qmgr(self, directive, undo=None):
        if undo:
            self.undo.callback(self.torque, "qmgr", "-c", undo, check=False)
        return self.torque("qmgr", "-c", directive).out

    def set_server(self, name, value):
        earlier = re.search(rf"^set server {name} = .*", self.qmgr("print server"), re.M)
        self.qmgr(f"set server {name} = {value}", earlier[0] if earlier else f"unset server {name}")

    def write(self, name, text, mode=0o644):
        """A file of the home, for the length of the test."""
        file = self.home / name
        if file.exists():
            self.undo.callback(file.write_bytes, file.read_bytes())
        else:
            self.undo.callback(file.unlink, missing_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def open(self):
        self.remove_jobs()
        self.qmgr(f"set node {self.node} np = {_SLOTS}")
        self.qmgr("set server scheduling = True")
        config = self.home / "mom_priv/config"
        if not config.exists() or config.read_text() != _MOM_CONFIG:
            config.write_text(_MOM_CONFIG)
            os.kill(self.daemon_pids()["pbs_mom"], signal.SIGHUP)
        if "create queue parked" not in self.qmgr("print server"):
            self.qmgr("create queue parked queue_type = Execution, enabled = True, started = False")
        wait_until(self.node_is_free, "the node to be free")

    def node_is_free(self):
        return "state = free" in self.torque("pbsnodes", self.node).out

    def start_daemons(self):
        running = self.daemon_pids()
        for name in self.daemons:
            if name in running:
                os.kill(running[name], signal.SIGCONT)
            else:
                self.torque(name)
        if len(running) < len(self.daemons):
            wait_until(lambda: not self.torque("qstat", "-B", check=False).code, "the server")
            # A restarted server takes a node for down until its next report.
            self.torque("momctl", "-h", self.node, "-q", "status_update_time=1")
            wait_until(self.node_is_free, "the node to report")
            self.torque("momctl", "-h", self.node, "-q", "status_update_time=45")

    def enqueue(self, script, count, user, state, array=None, options=()):
        words = ["-o", "/dev/null", "-e", "/dev/null", "-S", "/bin/sh", *options]
        words += {"running": [], "queued": ["-q", "parked"], "held": ["-h"]}[state]
        # A subjob adds its index to the path, and cannot write to /dev/null-1.
        words += ["-t", f"1-{array}", "-j", "oe", "-o", self.scratch / "output"] if array else []

        def submit(_):
            text = f"exec /bin/sh {script}\n"
            return self.torque("qsub", *words, user=user, stdin=text).out.strip()

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(submit, range(count)))

    def jobs(self):
        """Subjobs, and an array itself only if it has none."""
        found = {}
        for options in (["-t"], []):
            arrays = {re.sub(r"\[\d+\]", "[]", job) for job in found}
            for line in self.torque("qstat", *options).out.splitlines()[2:]:
                job, *_, user, _, state, _ = line.split()
                if job not in arrays:
                    found.setdefault(job, Job(job, _STATES.get(state, state), user))
        return list(found.values())

    def remove_jobs(self):
        self.start_daemons()

        def emptied():
            if jobs := self.jobs():
                self.torque("qdel", "-p", "all", check=False)
            self.kill_processes(f"{self.scratch}/")
            return not jobs and not self.leftovers()

        wait_until(emptied, "the lab's jobs to go")

    def leftovers(self):
        folders = ["mom_priv/jobs", "aux", "server_priv/jobs", "server_priv/arrays"]
        return [
            f"{parent}/{name}"
            for folder in folders
            for parent, _, names in os.walk(self.home / folder)
            for name in names
        ]

    def configuration(self):
        lines = self.qmgr("print server").splitlines(keepends=True)
        settings = [line for line in lines if line[0] != "#" and "next_job_number" not in line]
        # Ask the server for the nodes, since their file lags behind.
        nodes = re.findall(r"^\w.*\n|^ +np = .*\n", self.torque("pbsnodes").out, re.M)
        config = self.home / "mom_priv/config"
        # A server that has been restarted lists its queues in another order.
        return "".join(sorted(settings) + nodes) + (config.read_text() if config.exists() else "")

    def default_configuration(self):
        settings = sorted(_DEFAULTS.format(node=self.node).splitlines(keepends=True))
        return "".join(settings) + f"{self.node}\n     np = {os.cpu_count()}\n"

    def set_kill_delay(self, seconds):
        self.set_server("kill_delay", seconds)

    def change_configuration(self):
        self.set_server("comment", "changed")

    def daemon_pids(self):
        found = {}
        for process in sorted(psutil.process_iter(), key=lambda process: process.pid, reverse=True):
            with suppress(psutil.Error):
                name = process.name()
                if (
                    name in self.daemons
                    and self._is_ours(process)
                    and process.parent().name() != name
                ):
                    found[name] = process.pid
        return found

    def _is_ours(self, process):
        words = process.cmdline()
        if self.is_private:
            return str(self.home) in words
        return process.exe() == f"{self.prefix}/sbin/{process.name()}" and "-d" not in words

    def log_files(self):
        return [*self.home.glob("*_logs/*"), *self.home.glob("*_priv/accounting/*")]


LAB = TorqueLab
