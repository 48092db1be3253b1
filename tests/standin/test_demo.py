import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

import pbsreset
from pbsreset.standin import demo, tags
from pbsreset.testing.contract.lab import is_alive
from tests.standin.driving import daemons, select, sleeping, start


@contextmanager
def running_demo(folder, **environment):
    with subprocess.Popen(
        [sys.executable, "-m", "pbsreset", "demo", "--stand-in"],
        env={**os.environ, "TMPDIR": str(folder), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield process


def test_demo_resets_its_own_stand_in_and_no_other_scheduler(pbs, tmp_path):
    job = start(pbs)
    before = daemons(pbs), sleeping(pbs), [job]
    callers = {
        "PBS_HOME": str(pbs.home),
        "PBS_EXEC": str(pbs.exec_dir),
        "PBS_SERVER": pbs.server,
        "PBSRESET_STATE_DIR": str(tmp_path / "state"),
    }
    with running_demo(tmp_path, **callers) as process:
        out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (0, "")
    assert out.startswith("This is a stand-in, not PBS")
    assert "Before: 12 jobs (4 running), 5 job processes" in out
    assert "removed 12 jobs, killed 5 processes" in out
    assert "After: 0 jobs (0 running), 0 job processes" in out
    assert not any(is_alive(int(pid)) for pid in re.findall(r"pid (\d+)", out))
    assert list(tmp_path.iterdir()) == []
    assert (daemons(pbs), sleeping(pbs), select(pbs)) == before


@pytest.mark.parametrize(
    ("moment", "number"), [("  8 that wait", signal.SIGINT), ("Resetting", signal.SIGTERM)]
)
def test_interrupted_demo_leaves_nothing(tmp_path, moment, number):
    with running_demo(tmp_path) as process:
        assert any(line.startswith(moment) for line in process.stdout)
        (root,) = tmp_path.iterdir()
        os.killpg(process.pid, number)
        err = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert err == "pbsreset: error: the demo was interrupted; nothing of the stand-in is left\n"
    assert (list(tmp_path.iterdir()), tags.wearers(root, tags.PROGRAM, tags.JOB)) == ([], [])


def test_demo_does_not_take_the_word_of_the_reset(tmp_path, monkeypatch):
    monkeypatch.setattr(pbsreset, "reset", lambda *_, **__: pbsreset.Report(ok=True))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PBS_SERVER", "the-callers")
    environment = dict(os.environ)
    with pytest.raises(pbsreset.ResetFailed, match="the reset left"):
        demo.run()
    assert (list(tmp_path.iterdir()), dict(os.environ)) == ([], environment)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_user_with_no_name_gets_the_stand_in():
    """As under `docker run --user 54321`."""
    nameless = {"user": 54321, "group": 54321, "extra_groups": [], "cwd": "/", "text": True}
    try:
        subprocess.run([sys.executable, "-c", "import pbsreset"], check=True, **nameless)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("other users cannot run this Python")

    done = subprocess.run(
        [sys.executable, "-m", "pbsreset", "demo"],
        env={"PATH": os.defpath},
        capture_output=True,
        timeout=120,
        **nameless,
    )

    assert (done.returncode, done.stderr) == (0, "")
    assert "removed 12 jobs, killed 5 processes" in done.stdout
