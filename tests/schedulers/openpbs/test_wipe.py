"""A wipe's archive, the first job after it, and homes that are not plain folders."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from pbsreset.testing.contract.witness import Witness, files_under

pytestmark = pytest.mark.openpbs

_OTHERS_MAY_READ = stat.S_IRGRP | stat.S_IROTH


def test_the_archive_has_all_that_was_lost(lab):
    witness = Witness(lab, "wipe")
    (job,) = lab.start()
    planted = {
        "server_logs/20010203": (b"an old day\n\xff not UTF-8\nno line end", 0o644),
        "server_priv/accounting/20010203": (b"an old record\n", 0o600),
        "mom_priv/core.4242": (b"\x7fELF of the MoM", 0o600),
        "server_priv/core": (b"\x7fELF of the server", 0o400),
    }
    for name, (content, mode) in planted.items():
        (lab.home / name).write_bytes(content)
        (lab.home / name).chmod(mode)
    (lab.home / "server_priv/stray").touch()

    archive = Path(witness.reset()["archive"])

    assert not archive.is_relative_to(lab.home.resolve())
    assert not (lab.home / "server_priv/stray").exists()
    manifest = json.loads((archive / "manifest.json").read_text())
    assert (manifest["format"], manifest["complete"]) == (1, True)
    ((host, sizes),) = manifest["files"].items()
    logs = archive / host
    assert sizes == {str(file.relative_to(logs)): file.stat().st_size for file in files_under(logs)}
    for name, (content, mode) in planted.items():
        assert (logs / name).read_bytes() == content
        assert stat.S_IMODE((logs / name).stat().st_mode) & ~mode == 0
    assert any(job.encode() in file.read_bytes() for file in logs.glob("server_priv/accounting/*"))
    assert "changed-by-a-test" in (archive / "configuration.txt").read_text()
    # Some originals were shielded by their folder's mode alone, and hooks may hold secrets.
    for path in (archive, archive / "configuration.txt"):
        assert not path.stat().st_mode & _OTHERS_MAY_READ


@pytest.mark.long
def test_a_second_wipe_keeps_the_first_archive_and_reuses_job_numbers_safely(lab):
    archives = lab.scratch / "archives"
    first = Path(lab.reset("--strategy", "wipe", "--archive-dir", archives)["archive"])
    kept = {file: file.read_bytes() for file in files_under(first)}
    killed = lab.start(count=2)

    second = Path(lab.reset("--strategy", "wipe", "--archive-dir", archives)["archive"])

    assert sorted(archives.iterdir()) == [first, second]
    assert kept == {file: file.read_bytes() for file in files_under(first)}
    # A job is held if a temporary folder with its number is left over from another user's.
    assert lab.start(count=2, user=lab.other_user) == killed


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("stand-in", marks=pytest.mark.standin),
        pytest.param("real", marks=[pytest.mark.real("openpbs"), pytest.mark.long]),
    ],
)
def test_a_home_that_is_a_symlink_stays_one(lab, where):
    witness, target = Witness(lab, "wipe"), lab.home.with_name("moved-home")
    lab.start()
    lab.home.rename(target)
    lab.home.symlink_to(target)
    lab.undo.callback(shutil.rmtree, f"{target}.pbsreset", ignore_errors=True)
    lab.undo.callback(target.rename, lab.home)
    lab.undo.callback(lab.home.unlink)

    witness.reset()

    assert lab.home.readlink() == target


@pytest.mark.long
@pytest.mark.real("openpbs")
def test_a_home_that_is_a_mount_point_stays_one(lab):
    witness = Witness(lab, "wipe")
    lab.init_script("stop")
    aside = lab.scratch / "home"
    lab.run("cp", "-a", lab.home, aside)
    if lab.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", lab.home, check=False).code:
        pytest.skip("this host does not allow mounting")
    lab.undo.callback(lab.qmgr, "unset server comment")
    lab.undo.callback(lab.start_daemons)
    lab.undo.callback(lab.run, "umount", lab.home)
    lab.undo.callback(lab.init_script, "stop")
    lab.run("cp", "-a", f"{aside}/.", lab.home)
    lab.start_daemons()
    lab.start()

    witness.reset()

    assert os.path.ismount(lab.home)
