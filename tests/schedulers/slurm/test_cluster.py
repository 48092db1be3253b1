"""A private Slurm with several nodes, GPUs, partitions and accounting, of an ordinary user's."""

import getpass
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from pbsreset.testing.contract.lab import identity, is_alive, wait_until
from pbsreset.toolkit.onhost import procfs
from tests.labs.slurm import program

pytestmark = pytest.mark.real("slurm")

OWNER = "alice" if os.geteuid() == 0 else getpass.getuser()
PBSRESET = f"{sys.executable} -m pbsreset"
SHAPE = ["--nodes", "nid[00-02]", "--gpus", "2", "--partitions", "short,long"]
needs_database = pytest.mark.skipif(
    not all(os.path.exists(program(name)) for name in ("slurmdbd", "mariadbd")),
    reason="needs slurmdbd and MariaDB",
)
_OWN_NAME = 'import socket; socket.gethostbyname("nid02"); print(socket.getfqdn())'
_MPI_PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
int main(void) {
    int rank, sum;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d\n", sum);
    return MPI_Finalize();
}
"""


_TELL_AND_WAIT = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"


class Cluster:
    """Runs shell scripts beside a private Slurm, which lasts until the end of a `with`."""

    def __init__(self, *options, user=OWNER):
        self.scratch, self._user = Path(tempfile.mkdtemp(prefix="cluster-")), user
        self.scratch.chmod(0o1777)
        words = [*PBSRESET.split(), "private", "--scheduler", "slurm", *options, "--"]
        self.owner = subprocess.Popen(
            [*words, sys.executable, "-c", _TELL_AND_WAIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.scratch,
            **identity(user),
        )
        self._environment = json.loads(self.owner.stdout.readline())
        self.folder = Path(self._environment["SLURM_CONF"]).parent

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.owner.communicate(timeout=120)
        shutil.rmtree(self.scratch)

    def attempt(self, script, user=None):
        return subprocess.run(
            ["bash", "-ec", script],
            capture_output=True,
            text=True,
            timeout=200,
            cwd=self.scratch,
            env=self._environment,
            **identity(user or self._user),
        )

    def words(self, script, user=None):
        done = self.attempt(script, user)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.split()

    def accounted(self):
        return self.words("sacct -nXP -o state")

    def run_a_job(self):
        name = secrets.token_hex(4)
        self.words(f"sbatch -J {name} -o /dev/null --wrap true")
        asking = f"sacct -nXP --name {name} -o state"
        wait_until(lambda: self.words(asking) == ["COMPLETED"], "its record")

    def daemon(self, name):
        file = {"mariadbd": "database/pid", "munged": "munge/pid"}.get(name, f"{name}.pid")
        return psutil.Process(int((self.folder / file).read_text()))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(*SHAPE) as started:
        yield started


def has_namespaces():
    trial = ["unshare", "--map-root-user", "--uts", "--mount", "hostname", "trial"]
    return subprocess.run(trial, **identity(OWNER)).returncode == 0


def test_it_has_the_shape_asked_for(cluster):
    assert cluster.words("sinfo -ho '%P %N %c %G'") == [
        *("short*", "nid[00-02]", "8", "gpu:2"),
        *("long", "nid[00-02]", "8", "gpu:2"),
    ]
    assert cluster.words("srun -N3 printenv SLURMD_NODENAME | sort") == ["nid00", "nid01", "nid02"]


def test_no_daemon_takes_over_the_umask_of_munged_or_mariadb(cluster):
    pids = [cluster.daemon(name).pid for name in ("slurmctld", "slurmd-nid00")]
    masks = [cluster.words(f"grep Umask /proc/{pid}/status")[1] for pid in pids]
    assert masks == ["0022", "0022"]


def test_each_task_gets_its_own_gpu(cluster):
    script = "srun -N1 -n2 --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort"
    assert cluster.words(script) == ["0", "1"]


def test_each_node_has_its_host_name_and_finds_the_others_even_after_a_restart(cluster):
    if not has_namespaces():
        pytest.skip("needs user namespaces")
    script = f"srun -N3 {sys.executable} -c '{_OWN_NAME}' | sort"
    assert cluster.words(script) == ["nid00", "nid01", "nid02"]

    cluster.daemon("slurmd-nid01").kill()
    cluster.words(PBSRESET)

    assert cluster.words(script) == ["nid00", "nid01", "nid02"]
    assert socket.gethostname() != "nid01" and "nid01" not in Path("/etc/hosts").read_text()


@pytest.mark.skipif(not shutil.which("mpicc"), reason="needs an MPI")
@pytest.mark.parametrize("launcher", ["mpirun", "srun --mpi=pmix"])
def test_mpi_ranks_on_all_nodes_talk_to_each_other(cluster, launcher):
    (cluster.scratch / "sum.c").write_text(_MPI_PROGRAM)
    script = f"mpicc -o sum sum.c; salloc -Q -N3 -n3 {launcher} ./sum"
    assert cluster.words(script) == ["3", "3", "3"]


@needs_database
def test_the_owner_is_in_an_account_and_manages_the_others(cluster):
    assert cluster.words(f"sacctmgr -nP show user {OWNER} format=defaultaccount") == ["tests"]
    script = """sacctmgr -iQ add qos brief; sacctmgr -nP show qos brief format=name
        sacctmgr -iQ delete qos brief"""
    assert "brief" in cluster.words(script)


@needs_database
@pytest.mark.parametrize(
    "strategy", ["auto", pytest.param("purge", marks=pytest.mark.long), "wipe"]
)
def test_a_reset_empties_the_job_history_for_good(cluster, strategy):
    cluster.run_a_job()
    cluster.words("sbatch -N3 -o /dev/null --wrap 'srun sleep 600'; sbatch --hold --wrap true")

    done = cluster.attempt(f"{PBSRESET} --strategy {strategy}")

    assert (done.returncode, cluster.accounted()) == (0, []), done
    assert "slurmdbd" not in done.stderr
    # Whatever slurmctld still had to send goes before this job's record.
    cluster.run_a_job()
    assert cluster.accounted() == ["COMPLETED"]


@needs_database
@pytest.mark.long
def test_jobs_that_only_the_database_remembers_go_too(cluster):
    cluster.run_a_job()
    controller = cluster.daemon("slurmctld")
    controller.terminate()
    wait_until(lambda: not is_alive(controller.pid), "slurmctld to end")
    for file in cluster.folder.glob("state/job_state*"):
        file.unlink()
    cluster.words("slurmctld -i")
    assert cluster.words("squeue -htall") == [] != cluster.accounted()

    cluster.words(PBSRESET)

    assert cluster.accounted() == []


@needs_database
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mariadbd", "kill"),
        pytest.param("slurmdbd", "kill", marks=pytest.mark.long),
        pytest.param("mariadbd", "suspend", marks=pytest.mark.long),
        pytest.param("slurmdbd", "suspend", marks=pytest.mark.long),
    ],
)
def test_a_reset_brings_the_database_back_with_its_accounts(cluster, name, fault):
    account = f"{name}-{fault}"
    cluster.words(f"sacctmgr -iQ add account {account}")
    cluster.run_a_job()
    getattr(cluster.daemon(name), fault)()
    status = cluster.attempt(f"{PBSRESET} status")
    assert status.returncode == 1 and name in status.stdout, status

    cluster.words(PBSRESET)

    assert account in cluster.words("sacctmgr -nP show account format=account")
    cluster.run_a_job()
    assert cluster.accounted() == ["COMPLETED"]


@pytest.mark.long
def test_a_wipe_ends_a_node_that_was_cut_from_the_file_and_its_job():
    with Cluster("--nodes", "2") as cluster:
        cluster.words("sbatch -w node2 -o /dev/null --wrap 'echo $$ >pid; exec sleep 600'")
        pid_file, slurmd = cluster.scratch / "pid", cluster.daemon("slurmd-node2")
        job = int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the job"))
        cluster.words('sed -i /^NodeName=node2/d "$SLURM_CONF"')

        cluster.words(f"{PBSRESET} --strategy wipe")

        assert not (is_alive(job) or is_alive(slurmd.pid))
        assert cluster.words("sinfo -ho %N; srun printenv SLURMD_NODENAME") == ["node1", "node1"]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_reset_brings_its_munged_back(cluster, fault):
    cluster.words("sbatch -o /dev/null --wrap 'sleep 600'")
    getattr(cluster.daemon("munged"), fault)()

    done = cluster.attempt(PBSRESET)

    assert done.returncode == 0 and "munged" in done.stderr, done
    assert cluster.words("squeue -htall") == []
    assert cluster.words("srun -N3 echo ran") == ["ran"] * 3


@needs_database
def test_the_defaults_have_only_the_first_accounts(cluster):
    cluster.words(f"sacctmgr -iQ add account later; {PBSRESET} --no-preserve-state")

    assert cluster.words("sacctmgr -nP show account format=account") == ["root", "tests"]


@needs_database
def test_the_database_has_no_port_and_slurmdbd_only_one_on_loopback(cluster):
    def addresses(name):
        found = cluster.words(f"ss -Hltnp | awk '/pid={cluster.daemon(name).pid},/ {{print $4}}'")
        return [one.rpartition(":")[0] for one in found]

    assert addresses("mariadbd") == []
    assert not has_namespaces() or addresses("slurmdbd") == ["127.0.0.1"]


@needs_database
@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_another_user_reaches_neither_slurmdbd_nor_the_database(cluster):
    connect = (
        f"import socket; socket.socket(socket.AF_UNIX).connect('{cluster.folder}/database/socket')"
    )
    for script in ("sacctmgr show user", f'{sys.executable} -c "{connect}"'):
        assert cluster.attempt(script).returncode == 0
        assert cluster.attempt(script, "bob").returncode == 1


@needs_database
def test_nothing_is_left_when_its_owner_is_killed():
    with Cluster("--nodes", "2") as cluster:
        cluster.words("sbatch -N2 -o /dev/null --wrap 'srun sleep 600'")
        keeper = cluster.daemon("mariadbd").parent()
        family = [keeper, *keeper.children(recursive=True)]
        # The job is starting, so some of these live only for a moment.
        names = {procfs.read(process.pid, "comm").strip() for process in family}
        assert {b"slurmdbd", b"slurmd", b"munged"} <= names

        cluster.owner.kill()

        wait_until(lambda: not any(is_alive(one.pid) for one in family), "its processes to end")
        assert not cluster.folder.exists()


def test_nodes_may_have_names_as_long_as_a_cloud_gives():
    names = ["ip-172-31-122-105", "ip-172-31-122-106"]
    with Cluster("--nodes", ",".join(names), "--no-accounting") as cluster:
        assert cluster.words("srun -N2 printenv SLURMD_NODENAME | sort") == names
        spool = Path(cluster.words("scontrol show config | grep SlurmdSpoolDir")[-1])
        cluster.words("sbatch -N2 -o /dev/null --wrap 'srun sh -c \": >begun; sleep 600\"'")
        wait_until((cluster.scratch / "begun").exists, "the job to begin")

        cluster.words(f"{PBSRESET} --strategy fast-kill; {PBSRESET} --strategy wipe; srun -N2 true")

    assert not os.path.lexists(spool.parent)


def test_without_accounting_sacct_says_why_it_fails():
    with Cluster("--no-accounting") as cluster:
        done = cluster.attempt("sacct")

        assert done.returncode == 1 and "started without accounting" in done.stderr
        assert not cluster.attempt("sacct --version").stderr
        assert not (cluster.folder / "database").exists()
