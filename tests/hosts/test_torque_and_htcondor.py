"""Torque and HTCondor on two isolated hosts, each with a job that has left a process behind."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset.testing import IsolatedHost
from pbsreset.testing.contract.lab import wait_until
from pbsreset.toolkit import machine

pytestmark = pytest.mark.isolation
JOB = "setsid -f sleep 777; exec sleep 777"
_POOL = """
RELEASE_DIR = {prefix}
LIBEXEC = {libexec}
LOCAL_DIR = /var/pool
LOG = /var/pool/log
SPOOL = /var/pool/spool
EXECUTE = /var/pool/execute
LOCK = /var/pool/log
RUN = /var/pool/log
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
CONDOR_IDS = 1.1
CONDOR_HOST = {head}
DAEMON_LIST = MASTER STARTD {more}
NUM_CPUS = 1
UID_DOMAIN = pool
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = pool
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
SEC_DEFAULT_ENCRYPTION = OPTIONAL
SEC_DEFAULT_INTEGRITY = OPTIONAL
{allowed}
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
UPDATE_INTERVAL = 2
"""


class TwoHosts:
    def __init__(self, hosts, scheduler):
        self.hosts, self.scheduler = hosts, scheduler
        self.head, self.other = hosts.names[:2]
        for name in hosts.names:
            self.sh("useradd -m -u 4321 tester", name)

    def sh(self, text, on=None, stdin=""):
        done = self.hosts.run(["sh", "-ec", text], on, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done
        return done.stdout

    def reset(self, *arguments):
        words = [sys.executable, "-m", "pbsreset", *arguments, "--json"]
        words += ["--scheduler", self.scheduler, "--server", self.head]
        report = json.loads(self.hosts.run(words, stdout=subprocess.PIPE).stdout)
        assert report["ok"], report
        return report

    def sleepers(self):
        count = "ps -e -o args= | grep -cx 'sleep 777' || true"
        return [int(self.sh(count, name)) for name in self.hosts.names]

    def start_jobs(self):
        self.submit()
        wait_until(lambda: self.sleepers() == [2, 2], "a job on each host")


class Torque(TwoHosts):
    file = "/var/spool/torque/mom_priv/config"
    setting = "$logevent 255"

    def start(self):
        self.hosts.start_scheduler("torque")

    def submit(self):
        for name in self.hosts.names:
            qsub = f"qsub -d /tmp -k oe -l nodes={name}"
            self.sh(f"setpriv --reuid tester --regid tester --clear-groups {qsub}", stdin=JOB)

    def jobs(self):
        return self.sh("qstat")


class HTCondor(TwoHosts):
    file = "/etc/condor/condor_config"
    setting = "START = false"

    def start(self):
        prefix = machine.prefix_of("HTCondor", "sbin/condor_master", [], ["/usr", "/opt/condor"])
        self.hosts.environment["PATH"] = machine.path_with(prefix)
        libexec = next(filter(Path.exists, [prefix / "libexec/condor", prefix / "libexec"]))
        levels = ("READ", "WRITE", "DAEMON", "NEGOTIATOR", "ADMINISTRATOR")
        allowed = "\n".join(f"ALLOW_{level} = *" for level in levels)
        self.hosts.environment.pop("CONDOR_CONFIG", None)
        for name in self.hosts.names:
            more = "COLLECTOR NEGOTIATOR SCHEDD" if name == self.head else ""
            self.sh(
                f"mkdir -p /etc/condor; cat >{self.file}\n"
                "install -d -o 1 -g 1 /var/pool/log /var/pool/spool /var/pool/execute\n"
                "condor_master </dev/null >/dev/null 2>&1",
                name,
                _POOL.format(
                    prefix=prefix, libexec=libexec, head=self.head, more=more, allowed=allowed
                ),
            )
        machines = "condor_status -af Machine 2>/dev/null || true"
        wait_until(lambda: {*self.sh(machines).split()} == {*self.hosts.names}, "the hosts to join")

    def submit(self):
        description = f"""executable = /bin/sh
            arguments = "-c '{JOB}'"
            environment = PATH=/usr/bin:/bin
            transfer_executable = false
            initialdir = /tmp
            request_memory = 1
            request_disk = 1
            queue {len(self.hosts.names)}\n"""
        self.sh(
            "setpriv --reuid tester --regid tester --clear-groups condor_submit -",
            stdin=description,
        )

    def jobs(self):
        return self.sh("condor_q -allusers -af ClusterId")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(Torque, marks=pytest.mark.real("torque")),
        pytest.param(HTCondor, marks=pytest.mark.real("htcondor")),
    ],
)
def test_every_route_clears_both_hosts(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with IsolatedHost(hosts=1) as hosts:
        two = kind(hosts, kind.__name__.lower())
        two.start()
        two.sh(f"touch {two.file}", two.other)
        saved = two.sh(f"cat {two.file}", two.other)
        two.reset("baseline", "save", "site")

        for strategy in ("qdel", "fast-kill", "restore"):
            two.start_jobs()
            two.sh(f"cat >>{two.file}", two.other, two.setting + "\n")
            report = two.reset("--strategy", strategy, "--baseline", "site")
            assert (two.sleepers(), two.jobs()) == ([0, 0], ""), strategy
            assert two.sh(f"cat {two.file}", two.other) == saved
            assert two.other in report["drift"][0]

        two.start_jobs()
        archive = two.reset("--strategy", "wipe")["archive"]
        assert (two.sleepers(), two.jobs()) == ([0, 0], "")
        assert two.sh(f"find {archive}/{two.other} -type f", two.other)
        two.start_jobs()


@pytest.mark.long
@pytest.mark.real("torque")
def test_a_torque_node_that_was_created_again_gets_its_place_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with IsolatedHost(hosts=1) as hosts:
        two = Torque(hosts, "torque")
        two.start()
        two.reset("baseline", "save", "site")
        two.sh(f"qmgr -c 'delete node {two.head}'; qmgr -c 'create node {two.head}'")

        report = two.reset("--strategy", "qdel", "--baseline", "site")

        assert f"node {two.head}: listed after node {two.other}, was before it" in report["drift"]
        assert two.sh("pbsnodes -l all").split()[::2] == [two.head, two.other]
