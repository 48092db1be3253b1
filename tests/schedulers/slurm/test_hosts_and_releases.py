"""A private Slurm on hosts unlike a developer's, and what newer releases do differently."""

import os
import sys

import pytest

from pbsreset.core.installation import opened
from pbsreset.plugin.model import Request
from tests.isolated import _DOCKERS_CAPABILITIES

pytestmark = pytest.mark.real("slurm")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

PBSRESET = f"{sys.executable} -m pbsreset"


def private(script, *options):
    return [
        *PBSRESET.split(),
        "private",
        "--scheduler",
        "slurm",
        *options,
        "--",
        "sh",
        "-ec",
        script,
    ]


@as_root
def test_on_a_host_with_only_loopback_and_a_name_of_63_characters(lab):
    name = "pod-" + "x" * 59
    host = ["unshare", "--net", "--uts", "sh", "-ec", f'hostname {name}; ip link set lo up; "$@"']
    alice = ["setpriv", "--reuid=alice", "--regid=alice", "--init-groups"]
    script = f"srun printenv SLURMD_NODENAME; {PBSRESET} --canary >&2"

    said = lab.run(*host, "sh", *alice, "env", "HOME=/home/alice", *private(script))

    assert said.out.split() == [name]


@pytest.mark.parametrize("who", ["user", pytest.param("docker", marks=[as_root, pytest.mark.long])])
def test_a_job_that_asks_for_the_login_environment_runs_also_with_a_baseline(lab, who):
    script = (
        f"{PBSRESET} baseline save own; {PBSRESET} baseline export own own.txt;"
        f"{PBSRESET} baseline import again own.txt; {PBSRESET} --baseline again;"
        "timeout 60 sbatch --wait --export=GIVEN=yes -o out --wrap 'echo $GIVEN'"
    )
    docker = ["setpriv", f"--bounding-set={_DOCKERS_CAPABILITIES}"] * (who == "docker")

    lab.run(*docker, *private(script), user=None if docker else lab.user)

    assert (lab.scratch / "out").read_text() == "yes\n"


def test_a_baseline_covers_the_files_of_newer_releases_unless_it_is_older_than_that(lab):
    kept = lab.write("scrun.lua", "-- the site's\n")
    lab.start_afresh()
    lab.reset("baseline", "save", "newer")
    lab.undo.callback(lab.pbsreset, "baseline", "delete", "newer")
    kept.write_text("-- a test's\n")
    added = lab.write("jobcomp.lua", "-- a test's\n")

    lab.reset("--baseline", "newer")
    assert kept.read_text() == "-- the site's\n" and not added.exists()

    # Save it as release 1.0 did, which knew nothing of such a file.
    with opened(Request(scheduler="slurm")) as installation:
        saved = installation.baselines.load("newer").configuration
        del saved["controller"]["later files"]
        saved = {name: one for name, one in saved.items() if not name.endswith("scrun.lua")}
        installation.baselines.save("newer", installation.scheduler, saved, [])
    for strategy in ("fast-kill", "restore"):
        assert lab.reset("--baseline", "newer", "--strategy", strategy)["drift"] == []
        assert kept.exists()
