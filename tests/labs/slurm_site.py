"""A site's Slurm with slurmdbd and MariaDB, set up by hand on isolated hosts."""

import json
import os
import shlex
import sys
from contextlib import contextmanager

import pytest

from pbsreset.testing import IsolatedHost
from pbsreset.testing.contract.lab import wait_until
from tests.labs.slurm import program

_NEEDED = ("slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "mariadb-install-db", "sshd")
_SLURM_CONF = """\
ClusterName=site
SlurmctldHost={head}
SlurmUser=slurm
StateSaveLocation=/var/spool/slurm/state
SlurmdSpoolDir=/var/spool/slurm/spool
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={database}
AccountingStorageEnforce=associations,limits,qos
MaxNodeCount=16
NodeSet=workers Feature=cpu
PartitionName=cpu Nodes=workers Default=YES
"""
_PREPARE = """
id alice || useradd --uid 4321 alice
install -d -o slurm /var/spool/slurm/state /var/log/slurm
install -d -o munge /run/munge
mkdir -p /var/spool/slurm/spool
printf %s {conf} >/etc/slurm/slurm.conf
case $(slurmd -V) in *\\ 2[0-3].*) plugin=cgroup/v1 ;; *) plugin=disabled ;; esac
echo CgroupPlugin=$plugin >/etc/slurm/cgroup.conf
echo {key} | install -o munge -m 400 /dev/stdin /run/munge/key
setpriv --reuid munge --regid munge --init-groups \\
    munged --force --key-file /run/munge/key --seed-file /run/munge/seed
"""
_START_MARIADB = """
install -d -o slurm /run/mysqld /run/database
options="--no-defaults --user=slurm --datadir=/run/database --innodb-log-file-size=8M"
mariadb-install-db $options --auth-root-authentication-method=normal
setsid mariadbd $options --skip-networking --socket=/run/mysqld/mysqld.sock \\
    --pid-file=/run/mysqld/pid --innodb-buffer-pool-size=32M &
"""
_START_SLURMDBD = """
printf '%s\\n' DbdHost=$(hostname) SlurmUser=slurm StorageType=accounting_storage/mysql \\
    StorageUser=root LogFile=/var/log/slurm/slurmdbd.log PidFile=/run/slurmdbd.pid |
    install -o slurm -m 600 /dev/stdin /etc/slurm/slurmdbd.conf
slurmdbd
"""
REGISTER = "slurmd -Z --conf 'Feature=cpu Weight=4'"


class Site:
    """Every node is dynamic. The user alice has the account physics."""

    def __init__(self, hosts, database, workers):
        self.hosts, self.head = hosts, hosts.names[0]
        self.database, self.workers = database, workers
        self._inits = {}
        """For each host that has become a container, the pid of its init."""

    def run(self, script, on=None):
        words = ["/bin/sh", "-ec", f"cd /; {script}"]
        if init := self._inits.get(on or self.head):
            words = ["nsenter", f"--target={init}", "--pid", "--mount", *words]
        return self.hosts.run(words, on=on, capture_output=True, text=True, timeout=300)

    def sh(self, script, on=None):
        done = self.run(script, on)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, script, on=None):
        """For a script that leaves daemons, which would hold a pipe open."""
        self.sh(f"({script}) >/run/said 2>&1 </dev/null || {{ cat /run/said; false; }}", on)

    def until(self, script, on=None):
        wait_until(lambda: self.run(script, on).returncode == 0, script)

    def kill(self, pid_file, on=None):
        pid = self.sh(f"cat {pid_file}", on).strip()
        self.sh(f"kill -KILL {pid}", on)
        self.until(f"! test -e /proc/{pid}", on)

    def contain(self, command, on):
        """As `docker run --init` does: all that runs there ends when this command does."""
        sshd = "pgrep --oldest -x sshd"
        self.sh(f"kill $({sshd})", on)
        self.until(f"! {sshd}", on)
        inside = shlex.quote(f"/usr/sbin/sshd; exec {command}")
        self.start(f"unshare --pid --fork --mount-proc tini -- sh -c {inside} &", on)
        self.until("pgrep -x tini", on)
        self._inits[on] = self.sh("pgrep -x tini", on).strip()

    def start_mariadb(self):
        self.start(_START_MARIADB, self.database)
        # With MariaDB 11.8's library, a slurmdbd that has to create it fails its first query.
        self.until("mariadb --execute 'CREATE DATABASE slurm_acct_db'", self.database)

    def start_slurmdbd(self):
        self.start(_START_SLURMDBD, self.database)
        self.until("sacctmgr show cluster")

    def sacctmgr(self, *commands):
        return "".join(self.sh(f"sacctmgr -inP {command}") for command in commands)

    def pbsreset(self, *arguments):
        words = [sys.executable, "-m", "pbsreset", *arguments, "--scheduler", "slurm"]
        return self.run(shlex.join([*words, "--server", self.head]))

    def reset(self, *arguments):
        done = self.pbsreset(*arguments, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def as_alice(self, command):
        return self.sh(f"setpriv --reuid alice --regid alice --init-groups {command}").strip()

    def submit(self, options=""):
        return int(self.as_alice(f"sbatch --parsable -o /dev/null {options} --wrap 'sleep 900'"))

    def keep_busy(self):
        """Start a job on each node, and queue another. Returns their numbers."""
        jobs = [self.submit(f"--exclusive -w {node}") for node in [*self.workers, self.workers[0]]]
        for node in self.workers:
            self.until("pgrep -u alice -x sleep", node)
        self.until(f"sacct -nXj {jobs[0]} | grep RUNNING")
        return jobs

    def assert_empty_and_usable(self):
        # Finished jobs stay listed where slurmctld cannot be restarted.
        assert self.sh("squeue -h" if self._inits else "squeue -h -t all") == ""
        for node in self.workers:
            assert self.run("pgrep -x 'sleep|slurmstepd'", node).stdout == ""
        assert "No runaway jobs" in self.sh("echo N | sacctmgr show runawayjobs")
        ran = self.as_alice(f"timeout 60 srun --nodes={len(self.workers)} hostname")
        assert sorted(ran.split()) == self.workers

    def accounts(self):
        """Of all clusters."""
        shown = "show association", "show qos", "show user", "show account withcoordinators"
        return sorted(self.sacctmgr(*shown).splitlines())


@contextmanager
def running_site(workers=0, under_init=False):
    """With workers, slurmdbd has a host of its own too. Without, one host has everything."""
    needed = [*_NEEDED, *["tini"] * under_init]
    if missing := [name for name in needed if not os.path.isabs(program(name))]:
        pytest.skip(f"needs {missing[0]}")
    with IsolatedHost(hosts=workers and workers + 1) as hosts:
        hosts.environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        site = Site(hosts, hosts.names[-1], hosts.names[1:-1] or hosts.names)
        values = {
            "conf": shlex.quote(_SLURM_CONF.format(head=site.head, database=site.database)),
            "key": os.urandom(32).hex(),
        }
        for name in hosts.names:
            site.start(_PREPARE.format(**values), name)
        site.start_mariadb()
        site.start_slurmdbd()
        site.sacctmgr("add cluster site", "add account physics", "add user alice account=physics")
        site.contain("slurmctld -D", site.head) if under_init else site.start("slurmctld")
        site.until("scontrol ping")
        for name in site.workers:
            site.contain(f"{REGISTER} -D", name) if under_init else site.start(REGISTER, name)
            site.until(f"sinfo -hn {name} | grep idle")
        yield site
