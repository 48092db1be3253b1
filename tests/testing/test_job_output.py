"""What the report of a failed test shows of its jobs' output."""

import os
import pwd
import sys

import pytest

from pbsreset.plugin import JobOutput
from pbsreset.plugin.model import Request
from pbsreset.testing.daemon_logs import Bookmark

# For each scheduler, a command that submits the script job.sh with its output in the file `said`.
_SUBMIT = {
    "openpbs": "qsub -f -o said -j oe job.sh",
    "torque": "qsub -o said -j oe job.sh",
    "slurm": "sbatch --output=said-%4j job.sh",
    "htcondor": "echo queue | condor_submit executable=job.sh output=said "
    "should_transfer_files=NO -",
}
_TEST = """
import os, subprocess, time

def test_it(clean_pbs):
    subprocess.run({command!r}, shell=True, check=True, user={user!r})
    while not os.path.exists("written"):
        time.sleep(0.05)
    assert False
"""


@pytest.mark.real()
def test_a_failed_test_shows_the_end_of_its_jobs_output(lab):
    job = lab.scratch / "job.sh"
    job.write_text(f"#!/bin/sh\nseq -f line-%g 50\n: >{lab.scratch}/written\nexec {lab.sleep}\n")
    job.chmod(0o755)
    user = lab.user if os.geteuid() == 0 else None
    (lab.scratch / "test_it.py").write_text(_TEST.format(command=_SUBMIT[lab.scheduler], user=user))
    setting = f"pbsreset_scheduler={lab.scheduler}"

    said = lab.run(sys.executable, "-m", "pytest", "-o", setting, check=False, seconds=120).out

    assert "line-49\nline-50\n" in said and "line-1\n" not in said, said
    assert "munged" not in said


@pytest.mark.openpbs
def test_only_new_files_of_the_jobs_user_are_shown(lab):
    old, new, link = (lab.scratch / name for name in ("old.out", "new.out", "link.out"))
    old.write_text("of an earlier test\n")
    os.utime(old, (1, 1))
    bookmark = Bookmark(Request())
    new.write_text("of this test\n")
    os.mkfifo(lab.scratch / "pipe.out")
    link.symlink_to("/etc/passwd")
    patterns, stranger = [f"{lab.scratch}/*.out"], pwd.getpwnam("nobody").pw_uid

    shown = bookmark.output_since([JobOutput("1", os.geteuid(), patterns)])

    assert shown == {f"job 1, {new}": ["of this test"]}
    assert bookmark.output_since([JobOutput("1", stranger, patterns)]) == {}


# A job whose file has a part that the scheduler fills in, and a file of the user's that is like it.
_LOOKALIKES = [
    ("slurm", "sbatch -J mine --output=%x.txt job.sh", "token.txt"),
    ("slurm", "sbatch --array=7 --output=%u-%3a-%N job.sh", "my-api-token"),
    ("openpbs", "qsub -f -J 1-2 -o said -j oe job.sh", "said-token"),
    ("torque", "qsub -t 1 -o said -j oe job.sh", "said-token"),
]


@pytest.mark.parametrize(
    ("command", "other"),
    [pytest.param(*rest, marks=pytest.mark.real(name)) for name, *rest in _LOOKALIKES],
)
def test_no_other_file_of_the_user_passes_for_a_jobs_output(lab, command, other):
    job = lab.scratch / "job.sh"
    writing = f"echo its output; cd {lab.scratch}; echo made-up-secret >{other}; : >written"
    job.write_text(f"#!/bin/sh\n{writing}\nexec {lab.sleep}\n")
    user = lab.user if os.geteuid() == 0 else None
    (lab.scratch / "test_it.py").write_text(_TEST.format(command=command, user=user))
    setting = f"pbsreset_scheduler={lab.scheduler}"

    said = lab.run(sys.executable, "-m", "pytest", "-o", setting, check=False, seconds=120).out

    assert "\nits output\n" in said and "made-up-secret" not in said, said
