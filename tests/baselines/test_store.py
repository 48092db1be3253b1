import json
import shutil
import stat
from pathlib import Path

import pytest

import pbsreset
from pbsreset.baselines import differences
from pbsreset.baselines.store import Baselines
from pbsreset.errors import Refused, UsageError
from pbsreset.plugin.model import SiteFacts
from pbsreset.schedulers.openpbs.configuration import planner
from pbsreset.schedulers.openpbs.configuration.attributes import differing

FORMAT_1 = Path(__file__).with_name("format-1.json")


def edited(**changes):
    def edit(document):
        document.write_text(json.dumps(json.loads(document.read_text()) | changes))

    return edit


def the_copy(document):
    return next(document.parent.glob("*.copy"))


def flip_a_byte(document):
    with the_copy(document).open("r+b") as file:
        file.write(b"\xff")


DAMAGE = {
    "is damaged": lambda document: document.write_text(document.read_text()[:200]),
    "wrong checksum": edited(configuration={"server": {}}),
    "no valid 'configuration'": edited(configuration=[]),
    "made for host elsewhere": edited(host="elsewhere"),
    "made for version 1.0": edited(version="1.0"),
    "has format 2": edited(format=2),
    "missing or cut": lambda document: the_copy(document).unlink(),
    r"copy is damaged \(wrong checksum": flip_a_byte,
    "can be changed by other users": lambda document: document.chmod(0o666),
}


@pytest.mark.standin
def test_an_unusable_baseline_is_refused_with_the_reason(site):
    site.save(copy=True)
    site.qmgr("set server comment=changed")
    (job,) = site.lab.submit(state="held")
    folder, intact = site.state / "baselines", site.lab.scratch / "intact"
    shutil.copytree(folder, intact)
    before = site.shown(), site.lab.daemon_pids()
    for reason, damage in DAMAGE.items():
        damage(folder / "saved.json")
        with pytest.raises(Refused, match=reason):
            site.reset("restore")
        shutil.copytree(intact, folder, dirs_exist_ok=True)
    assert (site.shown(), site.lab.daemon_pids()) == before
    assert [one.id for one in site.lab.jobs()] == [job]


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/b", ".", "..", "", "_defaults", "a\n", "*"])
def test_a_name_is_not_a_path(name):
    for call in (pbsreset.save_baseline, pbsreset.diff_baseline, pbsreset.delete_baseline):
        with pytest.raises(UsageError, match="not a baseline name"):
            call(name)
    with pytest.raises(UsageError):
        pbsreset.reset(baseline=name)


@pytest.mark.standin
def test_a_baseline_is_private_and_is_replaced_and_deleted_whole(site):
    site.save(copy=True)
    site.qmgr("set server comment=second")
    site.save(copy=True)
    assert site.diff() == []
    files = list((site.state / "baselines").iterdir())
    assert sorted(file.suffix for file in files) == [".copy", ".json"]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (site.state, files[0].parent, *files)]
    assert modes == [0o700, 0o700, 0o600, 0o600]
    assert site.lab.pbsreset("baseline", "list").out == "saved\n"
    assert site.lab.pbsreset("baseline", "delete", "saved").code == 0
    assert list(files[0].parent.iterdir()) == []
    missing = site.lab.pbsreset("--baseline", "saved")
    assert missing.code == 3 and "there is no baseline saved" in missing.err


def test_format_1_still_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(tmp_path))
    monkeypatch.setattr("socket.gethostname", lambda: "head")
    (tmp_path / "baselines").mkdir()
    shutil.copy(FORMAT_1, tmp_path / "baselines/old.json")
    (tmp_path / "baselines/old.json").chmod(0o600)
    site = SiteFacts(
        version="23.06.06",
        server="head",
        home=Path("/nonexistent/pbs"),
        server_is_here=True,
        privileged=True,
        job_variable="PBS_JOBID",
    )
    wanted = Baselines(site).load("old").configuration
    assert wanted["server"]["comment"] == 'a, "b"\n007 Zürich \udcff'
    imports = [one for one in planner.setting_hooks(wanted, {}) if one.command == "import"]
    assert [one.changes[0][0] for one in imports] == ["script", "configuration"]
    assert "sched_priv/usage on head: removed" in map(
        str, differences.between(wanted, {}, differing)
    )


@pytest.mark.standin
def test_format_1_can_still_be_returned_to(site, monkeypatch):
    """Its sections are laid over a new baseline, which supplies this installation's own."""
    site.save()
    document = site.state / "baselines/saved.json"
    content = json.loads(document.read_text())
    for section, values in json.loads(FORMAT_1.read_text())["configuration"].items():
        section = section.replace(" head", f" {site.lab.node}")
        if not section.startswith(("daemons", "sched", "node")):
            wanted = content["configuration"].setdefault(section, {})
            owner = content["configuration"][f"file {site.lab.node} pbs.conf"]["owner"]
            wanted |= values | ({"owner": owner} if "owner" in values else {})
    monkeypatch.setattr(
        "pbsreset.baselines.store._digest", lambda _: content["configuration_sha256"]
    )
    document.write_text(json.dumps(content))
    site.reset()
    assert (site.home / "server_priv/hooks/check.PY").read_text() == "import pbs\n"
    assert stat.S_IMODE((site.home / "mom_priv/prologue").stat().st_mode) == 0o755
    assert "resources_max.licences = 4" in site.lab.qmgr("print server")
