"""Drives the OpenPBS of this host. Its jobs, hooks and configuration are not spared."""

import os
import pwd
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.testing.contract.lab import FEATURES, Job, Lab, is_alive, wait_until
from pbsreset.toolkit.onhost import private_tags

LOCKS = {
    "pbs_server": "server_priv/server.lock",
    "pbs_comm": "server_priv/comm.lock",
    "pbs_sched": "sched_priv/sched.lock",
    "pbs_mom": "mom_priv/mom.lock",
}
_STATES = {
    "Q": "queued",
    "H": "held",
    "W": "waiting",
    "R": "running",
    "S": "suspended",
    "E": "exiting",
    "B": "begun",
    "F": "finished",
    "X": "finished",
}
# Any number of jobs that need no CPU can run, so a test need not change the configuration.
_REQUESTS = {"running": ["-l", "ncpus=0"], "queued": ["-l", "ncpus=9999"]}
_REQUESTS["held"] = ["-h", *_REQUESTS["running"]]


def clock(seconds_from_now):
    return time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + seconds_from_now))


class OpenPBSCommands(Lab):
    """What the real OpenPBS and the stand-in have in common."""

    scheduler = "openpbs"
    node = socket.gethostname().partition(".")[0]
    bin: Path
    conf: Path

    def pbs(self, name, *arguments, **options):
        return self.run(self.bin / name, *arguments, **options)

    def qmgr(self, directive, undo=None, **options):
        """The directive `undo` runs after the test, and may fail, as it does after a wipe."""
        if undo:
            self.undo.callback(self.pbs, "qmgr", "-c", undo, check=False)
        return self.pbs("qmgr", "-c", directive, **options).out

    @property
    def is_before_22_05(self):
        return (self.bin.parent / "libexec/pbs_pgsql_env.sh").exists()

    def require_22_05(self, what):
        if self.is_before_22_05:
            pytest.skip(f"this release has no {what}")

    def set_server(self, attribute, value):
        undo = f"unset server {attribute}"
        if attribute == "scheduling":
            undo = "set server scheduling=True"
        self.qmgr(f"set server {attribute}={value}", undo)

    def conf_with(self, *lines, **settings):
        """An environment that names an edited copy of pbs.conf."""
        original = self.conf.read_text().splitlines()
        kept = [line for line in original if line.partition("=")[0] not in settings]
        added = [f"{key}={value}" for key, value in settings.items()]
        copy = self.scratch / "pbs.conf"
        copy.write_text("\n".join([*kept, *added, *lines, ""]))
        return {"PBS_CONF_FILE": str(copy)}

    def keep_history(self):
        self.set_server("job_history_enable", "True")

    def enqueue(self, script, count, user, state, array=None, flags=()):
        words = [self.bin / "qsub", "-o", "/dev/null", "-e", "/dev/null", *_REQUESTS[state], *flags]
        if array:
            words += ["-J", f"1-{array}"]
        # Without -f, qsub keeps one connection for all, in a process that lingers.
        if count <= 20:
            words.append("-f")
        loop = f'for _ in $(seq {count}); do echo "exec /bin/sh {script}" | "$@" || exit; done'
        return self.run("sh", "-c", loop, "sh", *words, user=user).out.split()

    def jobs(self):
        history = re.search(r"job_history_enable = True", self.qmgr("print server"))
        listing = self.pbs("qstat", "-f", "-w", "-t", *(["-x"] if history else [])).out
        jobs = []
        for block in ("\n" + listing).split("\nJob Id: ")[1:]:
            state = re.search(r"\n    job_state = (\w)", block)[1]
            owner = re.search(r"\n    Job_Owner = ([^@\n]+)", block)[1]
            jobs.append(Job(block.partition("\n")[0], _STATES.get(state, state), owner))
        return jobs

    def reserve(self, starts_in, *flags, user=None):
        """Make a confirmed reservation, and return the name of its queue."""
        words = ["-R", clock(starts_in), "-D", "600", "-I", "30", "-l", "ncpus=1", *flags]
        made = self.pbs("pbs_rsub", *words, user=user or self.user, environment={"PBS_TZID": "UTC"})
        assert " CONFIRMED" in made.out
        return made.out.partition(".")[0]

    def reservations(self):
        return re.findall(r"^Resv ID: (\S+)", self.pbs("pbs_rstat", "-f").out, re.MULTILINE)

    def leftovers(self):
        return sorted(os.listdir(self.home / "mom_priv/jobs")) + self.reservations()

    def hook(self, name, event, code, **attributes):
        file = self.scratch / f"{name}.py"
        file.write_text(code)
        settings = "".join(f",{key}={value}" for key, value in attributes.items())
        self.qmgr(f"create hook {name} event={event}{settings}", f"delete hook {name}")
        self.qmgr(f"import hook {name} application/x-python default {file}")
        if event.startswith("exec"):
            wait_until((self.home / f"mom_priv/hooks/{name}.PY").exists, "the MoM to get the hook")

    def set_kill_delay(self, seconds):
        self.qmgr(f"set queue workq kill_delay={seconds}", "unset queue workq kill_delay")

    def configuration(self):
        return self.qmgr("print server")

    def change_configuration(self):
        self.set_server("comment", "changed-by-a-test")

    def daemon_pids(self):
        pids = {}
        for name, lock in LOCKS.items():
            with suppress(OSError, ValueError, IndexError):
                pids[name] = int((self.home / lock).read_text().split()[0])
        return {name: pid for name, pid in pids.items() if is_alive(pid)}

    def log_files(self):
        return [*self.home.glob("*_logs/*"), *self.home.glob("server_priv/accounting/*")]


class OpenPBSLab(OpenPBSCommands):
    features = frozenset(FEATURES)
    user, other_user = "alice", "bob"
    _defaults = None

    def __init__(self):
        self.conf = Path(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf"))
        names = {account.pw_name for account in pwd.getpwall()}
        if os.geteuid() or not self.conf.exists() or not {self.user, self.other_user} <= names:
            pytest.exit(f"--real openpbs needs root, {self.conf}, and the users alice and bob", 2)
        super().__init__()
        settings = dict(re.findall(r"^(\w+)=(.*)$", self.conf.read_text(), re.MULTILINE))
        self.home = Path(settings["PBS_HOME"])
        self.bin = Path(settings["PBS_EXEC"], "bin")

    def open(self):
        is_new = not (self.home / "server_priv").exists()
        self.start_daemons()
        if is_new:
            if private_tags.tag_of(str(self.home)):
                # This is among a private one's defaults, which the init script does not know.
                self.qmgr("set server query_other_jobs=False")
            OpenPBSLab._defaults = self.configuration()
        if self.jobs():
            self.remove_jobs()

    def default_configuration(self):
        if self._defaults is None:
            self.init_script("stop")
            self.run("find", f"{self.home}/", "-mindepth", "1", "-delete")
            self.open()
        return self._defaults

    def init_script(self, verb, with_tag=True):
        """A private scheduler's daemons get their tag again, since later tests count on it."""
        tag = private_tags.tag_of(str(self.home))
        prefix = ["prlimit", f"--locks={tag}:"] if tag and with_tag else []
        self.run(*prefix, self.bin.parent / "libexec/pbs_init.d", verb, check=False)

    def start_daemons(self):
        for pid in self.daemon_pids().values():
            os.kill(pid, signal.SIGCONT)
        if len(self.daemon_pids()) == len(LOCKS) and self._node_state():
            return
        if self.daemon_pids():
            self.init_script("stop")
        self.init_script("start")
        wait_until(lambda: re.match("free|job-|offline$", self._node_state()), "the node", 90)

    def have_files_read(self):
        """An earlier test may have rewritten one, and then pbsreset would restart no daemon."""
        if config_files.unread_files(PbsLayout(), ""):
            self.reset("--strategy", "purge")

    def _node_state(self):
        found = re.search(r" state = (.*)", self.pbs("pbsnodes", self.node, check=False).out)
        return found[1] if found else ""

    def remove_jobs(self):
        def emptied():
            # A list of jobs can crash the server even with the precaution below.
            self.start_daemons()
            if jobs := [job for job in self.jobs() if not re.search(r"\[\d", job.id)]:
                # With -x, the server refuses to force an exiting job.
                history = [] if any(job.state == "exiting" for job in jobs) else ["-x"]
                # It crashes if the last job of a list has gone, so a held one ends the list.
                ids = [job.id for job in jobs] + self.submit(state="held")
                self.pbs("qdel", "-Wforce", *history, *ids, check=False)
                return False
            self.kill_processes(self.tag)
            for reservation in self.reservations():
                self.pbs("pbs_rdel", reservation, check=False)
            return not self.leftovers()

        wait_until(emptied, "the clean-up to empty the server", 180)

    def configuration(self):
        kinds = ["server", "sched", "hook", "node @default"]
        lines = "".join(self.qmgr(f"print {kind}", check=False) for kind in kinds).splitlines()
        files = ["sched_priv/sched_config", "mom_priv/config"]
        changing = re.compile(r"set (node|sched) \S* ?state = (?!offline)")
        # Sort the lines: a restarted server lists its hooks in the order of their files on disk.
        return "\n".join(
            sorted(line for line in lines if not changing.match(line))
            + [(self.home / name).read_text() for name in files]
        )


LAB = OpenPBSLab
