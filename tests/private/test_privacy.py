"""A real private scheduler and its tests keep to each other, whatever resets it has been through.

The other host is a network namespace, and the owner may use sudo, so these need an isolated host.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import ISOLATION_MARKER, Request
from pbsreset.private import choice
from pbsreset.testing.contract.hiding import DETACHED
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import procfs

pytestmark = [
    pytest.mark.real(),
    pytest.mark.skipif(not os.path.exists(ISOLATION_MARKER), reason="needs --isolated"),
]
needs_namespaces = pytest.mark.skipif(
    not procfs.has_capability(procfs.CAP_SYS_ADMIN), reason="needs CAP_SYS_ADMIN"
)
PBSRESET = [sys.executable, "-m", "pbsreset"]
_LIST_JOBS = {
    "openpbs": ["qstat"],
    "torque": ["qstat"],
    "slurm": ["squeue", "--noheader"],
    "htcondor": ["condor_q", "-allusers", "-af", "Owner"],
}
_MANAGE = {
    "openpbs": ["qmgr", "-c", "set server comment=mine"],
    "torque": ["qmgr", "-c", "set server comment=mine"],
    "slurm": ["scontrol", "update", "PartitionName=debug", "MaxTime=77"],
    "htcondor": ["condor_reconfig"],
}
_NEAR, _FAR = "10.78.0.1", "10.78.0.2"


class Private:
    """Reaches a running private scheduler from outside, with nothing but its PATH."""

    def __init__(self, lab, path):
        self.lab, self.path = lab, path
        self._setup = choice.setup_of(lab.scheduler, SchedulerContext(Request()))

    def run(self, *words, **options):
        return self.lab.run("env", "-i", f"PATH={self.path}", *words, **options)

    def submit(self, text):
        words, stdin = self._setup.submission(self.lab.script(text))
        self.run(*words, stdin=stdin, user=self.lab.user)

    def submission_line(self, text):
        """A line for a job's script, which calls the installed program and not its wrapper."""
        (program, *words), stdin = self._setup.submission(self.lab.script(text))
        return f"{installed(program)} {' '.join(words)} <{self.lab.script(stdin)}"

    def listing(self, user):
        return self.run(*_LIST_JOBS[self.lab.scheduler], user=user, check=False).out.strip()


def installed(program):
    folders = [one for one in os.get_exec_path() if "pbsreset-private-" not in one]
    return shutil.which(program, path=os.pathsep.join(folders))


@contextmanager
def running(lab, *options, prefix=(), user=None):
    words = ["private", "--scheduler", lab.scheduler, "--cpus", "4", *options]
    command = [*prefix, *PBSRESET, *words, "--", "sh", "-c", 'echo "$PATH"; exec cat']
    with lab.spawn(*command, user=user, stdout=subprocess.PIPE, text=True) as owner:
        path = owner.stdout.readline().strip()
        assert path, "it did not start"
        yield Private(lab, path)
    assert owner.returncode == 0


@pytest.fixture
def sudoer(lab):
    rule = Path("/etc/sudoers.d/pbsreset-privacy")
    if not rule.parent.is_dir():
        pytest.skip("needs sudo")
    rule.write_text(f"{lab.user} ALL=(root) NOPASSWD: {sys.executable}\n")
    lab.undo.callback(rule.unlink)
    return lab.user


@pytest.fixture
def open_ports(lab):
    """A function that says which of these ports another host can connect to."""
    with lab.spawn("unshare", "--net", "sh", "-c", "echo; exec cat", stdout=subprocess.PIPE) as far:
        far.stdout.readline()
        there = ["nsenter", f"--target={far.pid}", "--net"]
        lab.run(*f"ip link add near type veth peer name far netns {far.pid}".split())
        for prefix, end, address in [([], "near", _NEAR), (there, "far", _FAR)]:
            lines = f"addr add {address}/24 dev {end}\nlink set {end} up\n"
            lab.run(*prefix, "ip", "-batch", "-", stdin=lines)

        def knock(ports):
            one = f"(timeout 2 bash -c ': >/dev/tcp/{_NEAR}/{{0}}' && echo {{0}}) &"
            script = " ".join(map(one.format, ports)) + " wait"
            return set(map(int, lab.run(*there, "sh", "-c", script).out.split()))

        yield knock
        lab.run("ip", "link", "delete", "near")


def listening_ports():
    return {one.laddr.port for one in psutil.net_connections() if one.status == "LISTEN"}


def is_sleep(pid):
    return procfs.read(pid, "comm") == b"sleep\n"


def resets(private):
    """Put it through each kind of reset that replaces settings, and pause after each."""
    file = private.lab.scratch / "baseline"
    yield "the start"
    private.run(*PBSRESET, "--strategy", "wipe")
    yield "a wipe"
    for words in (["save", "own"], ["export", "own", file], ["import", "imported", file]):
        private.run(*PBSRESET, "baseline", *words)
    private.run(*PBSRESET, "--baseline", "imported")
    yield "an imported baseline"
    private.run(*PBSRESET, "--baseline", "own", "--strategy", "restore")
    yield "a restore"


@pytest.mark.needs("two_users")
@pytest.mark.parametrize("all_resets", [False, pytest.param(True, marks=pytest.mark.long)])
def test_its_jobs_submit_to_it_and_only_its_owner_sees_and_manages_it(lab, sudoer, all_resets):
    with running(lab, "--sudo", user=sudoer) as private:
        for after in resets(private) if all_resets else ["the start"]:
            private.submit(private.submission_line(f"exec {lab.sleep}"))
            wait_until(lambda: any(map(is_sleep, lab.processes())), f"a job's job after {after}")
            private.run(*_MANAGE[lab.scheduler], user=sudoer)

            assert lab.jobs() == [], after
            assert private.listing(sudoer) and not private.listing(lab.other_user), after


@pytest.mark.needs("two_users")
@pytest.mark.real("slurm")
def test_only_its_owner_reads_the_log_of_finished_jobs_that_a_site_keeps(lab, sudoer):
    site = lab.scratch / "slurm.conf"
    site.write_text("JobCompType=jobcomp/filetxt\nJobCompLoc=/var/log/jobs\n")
    with running(lab, "--sudo", "--no-accounting", "--baseline", site, user=sudoer) as private:
        search = ["grep", "-rls", "Name=confidential", Path(private.path.split(":")[0]).parent]
        submission = ["sbatch", "-W", "-J", "confidential", "-o", "/dev/null", "--wrap", "true"]
        for _ in range(2):
            private.run(*submission, user=sudoer)
            wait_until(lambda: lab.run(*search, user=sudoer, check=False).out, "the record")

            assert lab.run(*search, user=lab.other_user, check=False).out == ""
            private.run(*PBSRESET, "--strategy", "wipe")


@pytest.mark.long
@pytest.mark.real("slurm")
def test_its_slurmdbd_started_by_hand_writes_nothing_into_the_machines_mariadb(lab):
    if not all(map(shutil.which, ["mariadb", "mariadb-install-db", "mariadbd", "slurmdbd"])):
        pytest.skip("needs slurmdbd and all of MariaDB")
    data = ["--user=mysql", f"--datadir={lab.scratch}/data"]
    lab.run("install", "-d", "-o", "mysql", "/run/mysqld")
    lab.run("mariadb-install-db", *data)
    listing = ["mariadb", "-Ne", "SHOW DATABASES"]
    with lab.spawn("mariadbd", *data, "--skip-networking") as machines, ExitStack() as stack:
        stack.callback(machines.terminate)
        before = wait_until(lambda: lab.run(*listing, check=False).out, "MariaDB")
        private = stack.enter_context(running(lab))
        folder = Path(private.path.split(":")[0]).with_name("site") / "slurm"
        pid = int((folder / "slurmdbd.pid").read_text())
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not is_alive(pid), "slurmdbd to end")

        words = f"SLURM_CONF={folder}/slurm.conf", "timeout", "-k1", "5", "slurmdbd", "-D"
        said = private.run(*words, check=False).err

        assert lab.run(*listing).out == before and "Access denied" in said, said


@needs_namespaces
@pytest.mark.parametrize("all_resets", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_other_host_can_connect(lab, open_ports, all_resets):
    with socket.create_server(("", 0)) as control:
        before, (_, controls_port) = listening_ports(), control.getsockname()
        with running(lab) as private:
            for after in resets(private) if all_resets else ["the start"]:
                ports = listening_ports() - before
                assert ports and open_ports([*ports, controls_port]) == {controls_port}, after
    # Its rule has gone with it.
    port = min(ports)
    with socket.create_server(("", port)):
        assert open_ports([port]) == {port}


@needs_namespaces
@pytest.mark.long
@pytest.mark.real("openpbs", "torque")
def test_without_a_firewall_the_server_turns_other_hosts_away(lab):
    with running(lab, prefix=["setpriv", "--bounding-set=-net_admin"]) as private:
        for after in resets(private):
            assert "acl_host_enable = True" in private.run("qmgr", "-c", "list server").out, after


def test_a_reset_that_has_only_its_path_kills_what_has_left_its_job(lab):
    lab.start()
    wait_until(lambda: any(map(is_sleep, lab.processes())), "the machine's job")
    machines, escapee = (lab.jobs(), lab.processes()), lab.sleeper("job/escapee")
    with running(lab) as private:
        private.submit(f"setsid -w env -i sh -c '{escapee} &' {DETACHED}; exec {lab.sleep}")
        wait_until(lambda: any(map(is_sleep, lab.processes("job/escapee"))), "the escapee")

        report = private.run(*PBSRESET, "--json").json

        assert (report["jobs_removed"], report["suspects"]) == (1, [])
        assert (lab.jobs(), lab.processes()) == machines


@needs_namespaces
@pytest.mark.real("openpbs", "torque", "slurm")
def test_the_standard_files_lead_to_it_and_only_below_it(lab):
    lab.start()
    name, *words = _LIST_JOBS[lab.scheduler]
    listing = ["env", "-i", installed(name), *words]

    assert lab.run(*PBSRESET, "private", "--scheduler", lab.scheduler, "--", *listing).out == ""

    assert lab.run(name, *words).out


@pytest.mark.real("openpbs")
def test_a_private_openpbs_leaves_the_machines_cgroups_alone(lab):
    # OpenPBS asks systemctl whether to move its datastore into the cgroup of pbs.service.
    systemctl, asked = Path("/usr/local/bin/systemctl"), lab.scratch / "asked"
    systemctl.write_text(f"#!/bin/sh\necho $* >> {asked}\n")
    systemctl.chmod(0o755)
    lab.undo.callback(systemctl.unlink)
    file = lab.scratch / "baseline"
    file.write_text("format = 1\nscheduler = openpbs\n[hook pbs_cgroups]\nenabled = true\n")

    with running(lab, "--baseline", file) as private:
        hook = private.run("qmgr", "-c", "list hook pbs_cgroups").out

    assert "enabled = false" in hook and not asked.exists()


@pytest.mark.real("openpbs", "torque")
def test_a_baseline_cannot_give_it_another_host(lab):
    hosts, file = Path("/etc/hosts"), lab.scratch / "baseline"
    lab.undo.callback(hosts.write_text, hosts.read_text())
    hosts.write_text(f"{hosts.read_text()}{_FAR} far\n")
    node = "[node far]\nMom = far\n" if lab.scheduler == "openpbs" else "[node far]\n"
    with running(lab) as private:
        for text in (node, "host2 = far\n[server]\n"):
            file.write_text(f"format = 1\nscheduler = {lab.scheduler}\n{text}")
            outcome = private.run(*PBSRESET, "baseline", "import", "far", file, check=False)
            assert outcome.code == 3 and " far" in outcome.err, outcome
