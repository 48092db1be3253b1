"""--server-only with Torque, HTCondor and Slurm, on three isolated hosts."""

import pytest

from pbsreset.testing import IsolatedHost
from pbsreset.testing.contract.lab import wait_until
from tests.hosts.test_torque_and_htcondor import JOB, HTCondor, Torque, TwoHosts
from tests.labs.slurm import SITE_CONF

pytestmark = [pytest.mark.isolation, pytest.mark.long]


class Slurm(TwoHosts):
    def start(self):
        conf = SITE_CONF.format(host=self.head, nodes=",".join(self.hosts.names), slots=1)
        for name in self.hosts.names:
            self.sh(
                "mkdir -p /etc/slurm /var/spool/slurm/spool /var/log/slurm\n"
                "install -d -o slurm /var/spool/slurm/state; cat >/etc/slurm/slurm.conf\n"
                "echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf\n"
                f"{'slurmctld' if name == self.head else ''}\nslurmd >/dev/null 2>&1",
                name,
                conf + "AuthType=auth/none\nCredType=cred/none\n",
            )

    def submit(self):
        for name in self.hosts.names:
            sbatch = f"sbatch -D /tmp -o /dev/null -w {name} --wrap '{JOB}'"
            self.sh(f"setpriv --reuid tester --regid tester --clear-groups {sbatch}")

    def jobs(self):
        return self.sh("squeue -h")


CHANGES = {
    Torque: "qmgr -c 'create queue added'",
    HTCondor: f"echo 'MAX_JOBS_RUNNING = 77' >>{HTCondor.file}",
    Slurm: "scontrol update PartitionName=debug MaxTime=5",
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.real(kind.__name__.lower())) for kind in CHANGES]
)
def test_the_server_is_enough(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with IsolatedHost(hosts=2) as hosts:
        three = kind(hosts, kind.__name__.lower())
        three.start()
        three.sh(
            'printf "#!/bin/sh\\ntouch /tmp/ssh-used; exit 255\\n" >/tmp/ssh; chmod +x /tmp/ssh'
        )
        hosts.environment["PATH"] = "/tmp:" + three.sh("echo $PATH").strip()

        def run(*words):
            return three.reset(*words, "--server-only")

        run("wait")
        run("baseline", "save", "seen")
        run("baseline", "export", "seen", "/tmp/file")
        for strategy in ("qdel", "fast-kill"):
            before = three.sleepers()
            three.submit()
            running = [count + 2 for count in before]
            wait_until(lambda aim=running: three.sleepers() == aim, "a job on each host")
            three.sh(CHANGES[kind])
            run("baseline", "import", "typed", "/tmp/file")
            report = run("--strategy", strategy, "--baseline", "typed")
            assert list(report["uninspected_hosts"]) == list(hosts.names[1:]) and report["drift"]
            assert three.jobs() == "" and three.sleepers()[0] == 0
            # On the other hosts, the process that has left its job's session may stay.
            wait_until(
                lambda aim=running: all(map(int.__lt__, three.sleepers(), aim)), "the jobs to end"
            )
        assert run("baseline", "diff", "seen")["drift"] == []
        assert list(run("status")["uninspected_hosts"]) == list(hosts.names[1:])
        three.sh("test ! -e /tmp/ssh-used")
