"""No route destroys a file that the scheduler cannot make again."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import files_under

NAMES = [
    *("mom_priv/core_binding.sh", "mom_priv/site/tidy.sh", "server_priv/my_private.qmgr"),
    *("undelivered/12345678.head.OU", "spool/99.head.ER", "mom_priv/hooks/draft.py"),
]


@pytest.fixture
def plant(lab, monkeypatch):
    """Writes this text to each of the site's files. A baseline has their first version."""
    if lab.scheduler not in ("openpbs", "torque"):
        pytest.skip("no folder of this scheduler is ever emptied")
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.undo.callback(shutil.rmtree, lab.home / "mom_priv/site", ignore_errors=True)

    def plant(text):
        for name in NAMES:
            (lab.home / name).parent.mkdir(exist_ok=True)
            (lab.home / name).write_text(text)

    for name in NAMES:
        lab.undo.callback((lab.home / name).unlink, missing_ok=True)
    plant("first")
    lab.reset("baseline", "save", "saved")
    return plant


def texts(folder):
    return [(folder / name).exists() and (folder / name).read_text() for name in NAMES]


@pytest.mark.parametrize("route", ["restore", "live", pytest.param("wipe", marks=pytest.mark.long)])
def test_auto_leaves_them_in_place(lab, plant, route):
    plant("edited")
    (lab.home / NAMES[0]).unlink()
    lab.change_configuration()
    if route == "restore":
        server = lab.daemon_pids()["pbs_server"]
        os.kill(server, signal.SIGKILL)
        wait_until(lambda: not is_alive(server), "the server to die")

    report = lab.reset(*(["--no-preserve-state"] if route == "wipe" else ["--baseline", "saved"]))

    assert (report["strategy"] == route) == (route != "live")
    assert texts(lab.home) == [False, *["edited"] * (len(NAMES) - 1)]


@pytest.mark.parametrize("strategy", ["restore", pytest.param("wipe", marks=pytest.mark.long)])
def test_a_cold_route_that_was_named_archives_them_and_says_so(lab, plant, strategy):
    plant("edited")
    assert lab.reset("status")["problems"] == []
    (lab.home / "mom_priv/epilogue").write_text("#!/bin/sh\n")
    (lab.home / "mom_priv/epilogue").chmod(0o700)
    words = ["--strategy", strategy, *(["--baseline", "saved"] if strategy == "restore" else [])]
    assert NAMES[0] in " ".join(lab.reset(*words, "--dry-run")["steps"])

    report = lab.reset(*words)

    (archived,) = (one for one in Path(report["archive"]).iterdir() if one.is_dir())
    assert texts(archived) == ["edited"] * len(NAMES) and "edited" not in texts(lab.home)
    assert archived / "mom_priv/epilogue" in files_under(archived)
    assert any(NAMES[0] in warning for warning in report["warnings"])
