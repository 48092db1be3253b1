"""The library that shortens a private scheduler's pauses: who gets it, and what it leaves alone."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pbsreset.private import timing
from pbsreset.testing import PrivateScheduler
from pbsreset.testing.contract.lab import identity, wait_until
from pbsreset.toolkit.onhost import short_pauses

needs_library = pytest.mark.skipif(not timing.LIBRARY.exists(), reason="it was not built")
_PRELOADED = {"slurm": {"slurmctld"}, "openpbs": {"pbs_server.bin", "pbs_mom"}}
# Python stands in for a daemon, which the library knows by its name.
_AS_DAEMON = """
import ctypes, os, time
libc = ctypes.CDLL(None)
def lasts(function, argument):
    began = time.monotonic()
    function(argument)
    return time.monotonic() - began
"""


def run_as(name, code, **environment):
    return subprocess.run(
        [name, "-Sc", _AS_DAEMON + code],
        executable=sys.executable,
        env={"LD_PRELOAD": str(timing.LIBRARY), "PYTHONHOME": sys.base_prefix, **environment},
        capture_output=True,
        text=True,
        check=True,
        timeout=60,
    ).stdout


@pytest.fixture
def ready_datastore(tmp_path):
    (tmp_path / "datastore").mkdir()
    (tmp_path / "datastore/postmaster.pid").write_text("1\n/somewhere\nready   \n")
    return {"PBSRESET_STARTED_FOR": str(tmp_path)}


@needs_library
@pytest.mark.parametrize("name", ["slurmctld", "slurmd", "pbs_server.bin", "pbs_mom", "pbs_sched"])
@pytest.mark.parametrize("others", ["", "libm.so.6"])
def test_a_daemon_hands_on_the_users_preloads_but_not_this_one(name, others):
    code = "print(os.environ.get('LD_PRELOAD'))"
    said = run_as(name, code, LD_PRELOAD=f"{timing.LIBRARY}:{others}".rstrip(":"))
    assert said == f"{others or None}\n"


@needs_library
def test_a_starting_server_does_not_wait_for_a_datastore_that_is_ready(ready_datastore):
    code = "libc.sleep(1); libc.sleep(3600); print('up')"
    assert run_as("pbs_server.bin", code, **ready_datastore) == "up\n"


@needs_library
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("pbs_server.bin", "libc.listen(-1, 1); print(lasts(libc.sleep, 1))"),
        ("pbs_server.bin", "os.environ.clear(); print(lasts(libc.sleep, 1))"),
        ("pbs_mom", "print(lasts(libc.sleep, 1))"),
        ("slurmctld", "print(sum(lasts(libc.usleep, 100_000) for _ in range(10)))"),
    ],
    ids=["a hook's", "for a datastore that is not ready", "a MoM's", "a plugin's"],
)
def test_no_other_pause_is_shortened(name, code, ready_datastore):
    assert float(run_as(name, code, **ready_datastore)) >= 1


@pytest.mark.parametrize(
    ("release", "stock_timing", "is_built", "expected"),
    [
        ("1.2.3", False, True, "with short pauses"),
        ("1.2.3", True, True, "at its stock speed, as asked"),
        ("1.20.3", False, True, "does not know the pauses of release 1.20.3"),
        ("1.2.3", False, False, "without a C compiler"),
    ],
)
def test_only_a_known_release_gets_it(
    tmp_path, monkeypatch, release, stock_timing, is_built, expected
):
    monkeypatch.setattr(timing, "LIBRARY", tmp_path / "built")
    if is_built:
        timing.LIBRARY.touch()
    (folder := tmp_path / "pbsreset-private-0123abcd").mkdir()
    setup = SimpleNamespace(known_releases=("1.2.",), release=lambda: release)

    assert expected in timing.choose(folder, "toy", setup, stock_timing)
    assert bool(short_pauses.library_for(f"{folder}/site/conf")) == ("short" in expected)


def test_a_file_of_that_name_does_not_reach_a_scheduler_that_is_not_private(tmp_path):
    (tmp_path / short_pauses.FILE).touch()
    assert short_pauses.library_for(f"{tmp_path}/pbs.conf") is None


def test_the_build_succeeds_without_a_compiler(tmp_path):
    pytest.importorskip("setuptools", "64")
    words = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    environment = {**os.environ, "CC": "no-such-compiler"}
    subprocess.run(words, cwd=Path(__file__).parents[2], env=environment, check=True)
    assert list(tmp_path.rglob("*.so")) == []


def preloaded(private):
    """The names of the processes that have this scheduler's library."""
    names, library = set(), str(private.folder.with_name(short_pauses.FILE))
    for process in psutil.process_iter(["name"]):
        with suppress(OSError):
            if library in Path(f"/proc/{process.pid}/maps").read_text():
                names.add(process.info["name"])
    # Before 23.11 this is a mere fork of slurmctld.
    return names - {"slurmscriptd"}


@needs_library
@pytest.mark.real(*_PRELOADED)
@pytest.mark.parametrize("stock_timing", [False, True])
def test_its_daemons_keep_their_timing_through_a_restart_and_no_job_inherits_it(
    lab, stock_timing, caplog
):
    caplog.set_level("DEBUG", "pbsreset.private")
    options = {"accounting": False} if lab.scheduler == "slurm" else {}
    with PrivateScheduler(
        lab.scheduler, stock_timing=stock_timing, set_environment=False, **options
    ) as private:
        if "does not know the pauses" in caplog.text:
            pytest.skip("this release runs at its stock speed")

        def run(*words, user=None):
            place = {"env": private.environment, "cwd": lab.scratch, **identity(user)}
            subprocess.run(words, check=True, **place)

        def run_a_job(seen):
            job = lab.script(
                f"cat /proc/$$/maps /proc/$$/environ > {seen}.new; mv {seen}.new {seen}"
            )
            if lab.scheduler == "slurm":
                run("sbatch", "--wrap", f"sh {job}")
            else:
                run("qsub", "-f", "-o/dev/null", "-joe", "--", "/bin/sh", job, user=lab.user)
            wait_until(seen.exists, "the job")
            assert b"pauses" not in seen.read_bytes() and b"libc" in seen.read_bytes()
            if lab.scheduler == "slurm":
                step = ["srun", "cat", "/proc/self/maps", "/proc/self/environ"]
                said = subprocess.check_output(step, env=private.environment, cwd=lab.scratch)
                assert b"short-pauses" not in said and b"libc" in said
            assert preloaded(private) == (set() if stock_timing else _PRELOADED[lab.scheduler])

        run_a_job(lab.scratch / "first")
        run(sys.executable, "-m", "pbsreset", "--strategy", "purge")
        if lab.scheduler == "slurm":
            run("scontrol", "reconfigure")
        run_a_job(lab.scratch / "second")
        assert "pauses" not in str(private.environment)


_HOOK = """
import os, subprocess, time, pbs
began = time.monotonic()
time.sleep(1)
child = subprocess.check_output(["/bin/cat", "/proc/self/maps", "/proc/self/environ"])
with open("{seen}.new", "w") as file:
    print(time.monotonic() - began, dict(os.environ), child, file=file)
os.rename("{seen}.new", "{seen}")
pbs.event().accept()
"""


@needs_library
@pytest.mark.real("openpbs")
def test_no_hook_of_the_server_or_the_mom_inherits_it(lab):
    with PrivateScheduler("openpbs", set_environment=False) as private:
        if preloaded(private) != _PRELOADED["openpbs"]:
            pytest.skip("this release runs at its stock speed")

        def run(*words, user=None):
            place = {"env": private.environment, "cwd": lab.scratch, **identity(user)}
            subprocess.run(words, check=True, **place)

        seen = {event: lab.scratch / event for event in ("queuejob", "exechost_periodic")}
        for event, file in seen.items():
            (script := file.with_suffix(".py")).write_text(_HOOK.format(seen=file))
            often = ",freq=1" if "periodic" in event else ""
            run("qmgr", "-c", f"create hook {event} event={event}{often}")
            run("qmgr", "-c", f"import hook {event} application/x-python default {script}")
        run("qsub", "-f", "-h", "--", "/bin/true", user=lab.user)

        for event, file in seen.items():
            wait_until(file.exists, f"the {event} hook")
            slept, _, inherited = file.read_text().partition(" ")
            assert float(slept) >= 1
            assert "short-pauses" not in inherited and "libc" in inherited
