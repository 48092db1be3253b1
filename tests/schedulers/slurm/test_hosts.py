"""Two hosts. Run as root on the first, with `--real slurm` and PBSRESET_TEST_HOSTS=SECOND."""

import os
import shlex

import pytest

from pbsreset.testing.contract.lab import wait_until
from tests.labs.slurm import SLOTS

pytestmark = pytest.mark.real("slurm")

_START = """
mkdir -p /run/munge {spool} /var/log/slurm {scratch}/job; chown munge /run/munge
ln -sf $(command -v sleep) {scratch}/job
munge -n || setpriv --reuid munge --regid munge --init-groups munged --seed-file /run/munge/seed
slurmd
"""


class Second:
    """Driven and watched with plain ssh. It has the same users, programs and MUNGE key."""

    def __init__(self, lab, name):
        self.lab, self.name = lab, name

    def sh(self, text, stdin=""):
        return self.lab.run("ssh", self.name, f"PATH=$PATH:/usr/sbin; {text}", stdin=stdin).out

    def processes(self):
        lines = self.sh("ps -e -ww -o pid=,stat=,args=").splitlines()
        ours = (self.lab.tag, "slurmstepd:")
        rows = [line.split(None, 2) for line in lines]
        return [pid for pid, state, words in rows if words.startswith(ours) and state[0] != "Z"]

    def kill_slurmd(self):
        self.sh("kill -9 $(cat /run/slurmd.pid) || true")

    def clean(self):
        self.kill_slurmd()
        self.sh(f"kill -9 {' '.join(self.processes())}; rm -rf {self.lab.spool} {self.lab.scratch}")


@pytest.fixture
def second(lab):
    names = os.environ.get("PBSRESET_TEST_HOSTS", "").replace(",", " ").split()
    if not names:
        pytest.skip("needs another host in PBSRESET_TEST_HOSTS")
    second = Second(lab, names[0])
    lab.undo.callback(second.clean)
    lab.configure(f"NodeName={second.name} CPUs={SLOTS}")
    for file in (lab.conf, lab.conf.with_name("cgroup.conf")):
        second.sh(f"cat > {file}", file.read_text())
    second.sh(f"({_START.format(spool=lab.spool, scratch=lab.scratch)}) >/dev/null 2>&1")
    return second


def start_spanning_job(lab, second):
    task = shlex.quote(f"(setsid {lab.sleep} &); exec {lab.sleep}")
    lab.submit(f"srun sh -c {task}", options=["--nodes=2"])
    wait_until(lambda: len(second.processes()) == 3, "a task, its orphan and its slurmstepd")


def assert_both_run_a_job(lab, second):
    names = lab.slurm("srun", "--nodes=2", "--chdir=/", "hostname", user=lab.user, seconds=60)
    assert sorted(names.split()) == sorted([lab.node, second.name])


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill", "purge", "wipe"])
def test_a_job_on_two_hosts_goes_from_both(lab, second, strategy):
    start_spanning_job(lab, second)
    assert lab.pbsreset("--strategy", strategy).code == 3

    report = lab.reset("--strategy", strategy, "--server", lab.node)

    lab.assert_empty()
    assert second.processes() == []
    assert_both_run_a_job(lab, second)
    if strategy == "wipe":
        assert second.sh(f"cat {report['archive']}/{second.name}/*/slurmd.log")


def test_a_dead_slurmd_and_a_changed_file_on_the_other_host_are_mended(lab, second):
    file, named = lab.conf.with_name("cgroup.conf"), ["--server", lab.node]
    start_spanning_job(lab, second)
    lab.reset("baseline", "save", "two", *named)
    lab.undo.callback(lab.pbsreset, "baseline", "delete", "two")
    second.sh(f"echo ConstrainCores=no >> {file}")
    second.kill_slurmd()

    lab.reset("--baseline", "two", *named)

    assert (second.processes(), second.sh(f"cat {file}")) == ([], file.read_text())
    assert_both_run_a_job(lab, second)


def test_nothing_is_claimed_for_a_host_out_of_reach(lab, second):
    lab.submit(options=[f"--nodelist={second.name}"], state="held")

    outcome = lab.pbsreset("--server", lab.node, "--remote-command", "none")

    assert outcome.code == 1 and f"could not inspect {second.name}" in outcome.err


def test_on_a_login_node_only_a_named_server_is_reset(lab, second):
    second.kill_slurmd()
    lab.write(lab.conf.name, lab.conf.read_text().replace(f"NodeName={second.name}", "#"))
    lab.start_afresh()
    second.sh(f"cat > {lab.conf}", lab.conf.read_text())
    lab.start()
    (others,) = lab.submit(state="held", user=lab.other_user)
    words = ["ssh", second.name, "runuser", "-u", lab.user, "--", *lab.command("--user", lab.user)]

    refused = lab.run(*words, check=False)
    assert refused.code == 3 and "another host" in refused.err and lab.processes()

    lab.run(*words, "--server", lab.node, "--server-only")
    lab.let_history_stay(lab.user)
    assert ([job.id for job in lab.jobs()], lab.processes()) == ([others], [])
