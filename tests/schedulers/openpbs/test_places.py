"""Logs, homes and servers that are not where they usually are."""

import pytest

from pbsreset.testing.contract.witness import everything, files_under

pytestmark = pytest.mark.openpbs


def test_an_archive_inside_the_moms_own_home_is_refused(lab):
    mom_home = lab.scratch / "mom"
    mom_home.mkdir()
    before = everything(lab)
    outcome = lab.pbsreset(
        *("--strategy", "wipe", "--archive-dir", mom_home / "archives"),
        environment={"PBS_MOM_HOME": str(mom_home)},
    )
    assert outcome.code == 3 and "would be lost" in outcome.err
    assert everything(lab) == before


def test_the_old_name_of_pbs_server_cannot_get_past_the_guard(lab):
    named = lab.pbsreset("--server", lab.node, environment={"PBS_DEFAULT": "elsewhere.invalid"})
    assert named.code == 3 and "the server here is elsewhere.invalid" in named.err


def test_logs_in_any_folder_are_archived_once_and_a_shared_folder_keeps_other_files(
    lab, monkeypatch
):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    shared = lab.scratch / "shared"
    for folder in (shared, lab.home / "second"):
        folder.mkdir()
        (folder / "20010101").write_text(f"a line in {folder.name}")
    (shared / "other-program.log").touch()
    (lab.home / "linked_logs").symlink_to(shared)
    lab.undo.callback(lab.run, "rm", "-rf", lab.home / "linked_logs", lab.home / "second")
    lab.reset("baseline", "save", "saved")
    archive = lab.reset("--strategy", "restore", "--baseline", "saved")["archive"]
    found = [file for place in (archive, lab.home, shared) for file in files_under(place)]
    texts = sorted(file.read_text() for file in found if file.name == "20010101")
    assert texts == ["a line in second", "a line in shared"]
    assert (shared / "other-program.log").exists()


@pytest.mark.parametrize("setting", [{"PBS_EXEC": "/no/such/folder"}, {"PBS_START_SERVER": "0"}])
def test_a_wipe_that_could_not_start_the_daemons_again_is_refused(lab, setting):
    before = everything(lab)
    outcome = lab.pbsreset("--strategy", "wipe", environment=setting)
    assert outcome.code == 3 and next(iter(setting)) in outcome.err
    assert everything(lab) == before


def test_a_baseline_does_not_reach_into_a_mom_home_that_it_never_had(lab, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.reset("baseline", "save", "saved")
    prologue = lab.scratch / "other/mom_priv/prologue"
    prologue.parent.mkdir(parents=True)
    prologue.touch()
    moved = {"PBS_MOM_HOME": str(lab.scratch / "other")}
    assert lab.pbsreset("--baseline", "saved", environment=moved).code == 3
    assert prologue.exists()


def test_a_schedulers_folder_that_a_baseline_lacks_keeps_its_files(lab, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.reset("baseline", "save", "saved")
    (lab.home / "sched_priv_backup").mkdir()
    (lab.home / "sched_priv_backup/notes").write_text("precious")
    lab.undo.callback(lab.run, "rm", "-rf", lab.home / "sched_logs_backup")
    lab.reset("--baseline", "saved")
    assert not (lab.home / "sched_priv_backup").exists()
    assert [file.read_text() for file in files_under(lab.home / "sched_logs_backup")] == [
        "precious"
    ]


@pytest.mark.real("openpbs")
def test_nothing_is_claimed_for_a_mom_that_a_clients_pbs_conf_hides(lab):
    lab.start()
    (lab.scratch / "client").mkdir()
    off = {f"PBS_START_{daemon}": 0 for daemon in ("SERVER", "SCHED", "COMM", "MOM")}

    outcome = lab.pbsreset(
        "--json", environment=lab.conf_with(PBS_HOME=lab.scratch / "client", **off)
    )

    assert (outcome.code, list(outcome.json["uninspected_hosts"])) == (1, [lab.node])
    assert "is a client's" in outcome.err
