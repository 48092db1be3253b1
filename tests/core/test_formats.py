"""Files that earlier versions wrote keep opening. Never edit a sample: add one."""

import json
from pathlib import Path

import pytest

from pbsreset import Refused
from pbsreset.core.archive import Archive
from pbsreset.core.journal import Journal
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request, SiteFacts

SAMPLES = Path(__file__).with_name("samples")
JOURNAL = json.loads((SAMPLES / "journal-1.json").read_text())
MANIFEST = json.loads((SAMPLES / "manifest-1.json").read_text())


def put(path, content):
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.fixture
def open_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(tmp_path))
    # Whatever this machine has at the sample's path must not matter.
    monkeypatch.setattr(Path, "resolve", lambda path: path)
    return lambda: Journal.open(Path(JOURNAL["home"]))


def archives(root, count):
    stamps = [f"2026010{day}T030405.000006Z" for day in range(1, count + 1)]
    return [put(root / stamp / "manifest.json", MANIFEST).parent for stamp in stamps]


def test_a_format_1_journal_opens_and_is_written_back_the_same(tmp_path, open_journal):
    path = put(tmp_path / "journal.json", JOURNAL)
    journal = open_journal()
    (mark,) = journal.marks["node1"]
    assert (mark.job, mark.user, mark.processes) == ("7.head", "alice", [[4321, 98765]])
    assert journal.settings == {"toy": {"scheduling": "on", "comment": None}}
    assert (journal.hosts, journal.unfinished.strategy) == (["node1"], "wipe")
    journal.save()
    assert json.loads(path.read_text()).items() >= JOURNAL.items()


def test_the_next_run_puts_back_what_a_format_1_journal_holds(toy):
    (toy.home / "scheduling").write_text("off")
    live = JOURNAL | {"home": str(toy.home), "hosts": [], "marks": {}, "unfinished": None}
    path = put(Path(f"{toy.home}.pbsreset/journal.json"), live)
    assert toy.run().code == 0
    assert toy.state() == (0, "on") and not path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(JOURNAL | {"format": 99}, "upgrade"), (JOURNAL | {"home": "/another"}, "is about /another")],
)
def test_a_journal_for_another_release_or_home_is_refused_and_kept(
    tmp_path, open_journal, content, message
):
    path = put(tmp_path / "journal.json", content)
    with pytest.raises(Refused, match=message):
        open_journal()
    assert path.exists()


def test_a_new_manifest_has_every_field_of_format_1(tmp_path):
    session, log = (
        SchedulerContext(Request(archive_dir=tmp_path / "archives")),
        put(tmp_path / "log", "abc"),
    )
    facts = {"version": "1", "server": "s", "job_variable": "J", "home": tmp_path / "home"}
    archive = Archive(session, SiteFacts(server_is_here=True, privileged=True, **facts))
    archive.move_in({session.hosts.here: {str(log): "logs/today"}})
    written = json.loads((archive.path / "manifest.json").read_text())
    assert {key: type(written[key]) for key in MANIFEST} == {
        key: type(value) for key, value in MANIFEST.items()
    }
    assert written["files"] == {session.hosts.here: {"logs/today": 3}} and written["complete"]


@pytest.mark.parametrize(("keep", "deleted"), [(0, 3), (2, 1), (5, 0)])
def test_prune_deletes_the_oldest_archives_and_nothing_else(toy, keep, deleted):
    root = Path(f"{toy.home}.pbsreset/archives")
    made = archives(root, 3)
    others = [put(root / "notes/manifest.json", "{}"), put(root / "20200101T0Z/mine", "text")]
    report = toy.run("prune", "--keep", str(keep), "--json").json
    assert report["deleted"] == [str(path) for path in made[:deleted]]
    assert [path for path in made if path.exists()] == made[deleted:]
    assert all(path.exists() for path in others) and toy.state() == (3, "on")


def test_prune_deletes_nothing_if_an_archive_is_not_understood(toy, tmp_path):
    made = archives(tmp_path / "elsewhere", 3)
    put(made[1] / "manifest.json", MANIFEST | {"format": 99})
    outcome = toy.run("prune", "--keep", "0", "--archive-dir", tmp_path / "elsewhere")
    assert outcome.code == 3 and str(made[1]) in outcome.err
    assert all(path.exists() for path in made)
