"""Many resets from one process, under random load, leave nothing behind."""

import random
import re
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

import pbsreset
from pbsreset.testing.contract.witness import files_under

CALLS = {
    "auto": {},
    "qdel": {"strategy": "qdel"},
    "fast-kill": {"strategy": "fast-kill"},
    "baseline": {"baseline": "saved"},
    "restore": {"strategy": "restore", "baseline": "saved"},
}
# What PBS, its datastore and the test's own commands write for themselves.
THEIRS = re.compile(
    r"/(datastore|\w+_logs|accounting|hooks/tmp|topology)/|/\.pbs_last_query|/db_errfile"
)


def footprint(scene):
    lab, me = scene.lab, psutil.Process()
    places = [lab.home, lab.scratch, "/var/tmp" if lab.real else lab.home.parent]
    files = {path for place in places for path in map(str, files_under(place))}
    own = (str(scene.archives), lab.tag)
    daemons = {*lab.daemon_pids().values(), scene.pid("datastore")}
    return {
        "files": {path for path in files if not THEIRS.search(path) and not path.startswith(own)},
        "tmpdirs": set(Path("/var/tmp").glob("pbs.*")) if lab.real else set(),
        "descriptors": me.num_fds(),
        "threads": threading.active_count(),
        "children": {child.pid for child in me.children()},
        "processes": sorted(
            process.name()
            for process in psutil.process_iter()
            if lab.real and process.ppid() == 1 and process.pid not in daemons
        ),
    }


@pytest.mark.parametrize("resets", [6, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.thorough
def test_resets_in_a_row_leave_nothing(scene, resets, monkeypatch):
    lab, dice = scene.lab, random.Random(resets)
    monkeypatch.setattr(tempfile, "tempdir", str(lab.scratch))
    scene.prepare("to-baseline")
    texts = [
        None,
        f"(setsid {lab.sleep} &); exec {lab.sleep}",
        "true",
        f"{lab.sleep} & {lab.sleep}",
    ]
    lab.start()
    pbsreset.reset(scheduler="openpbs", **CALLS["restore"])
    before = footprint(scene)
    for name in dice.choices(list(CALLS), weights=[6, 4, 6, 6, 1], k=resets):
        for _ in range(dice.randint(0, 3)):
            user, state = dice.choice([lab.user, lab.other_user]), dice.choice(["running", "held"])
            options = {"array": 3} if dice.random() < 0.2 else {}
            lab.submit(dice.choice(texts), dice.randint(1, 3), user, state, **options)
        if "baseline" in CALLS[name]:
            lab.change_configuration()
        report = pbsreset.reset(scheduler="openpbs", timeout=120, **CALLS[name])
        assert report.ok and not report.repaired and not lab.own(report.suspects)
        lab.assert_empty()
    scene.assert_reached()
    after = footprint(scene)
    assert after.pop("files") - before.pop("files") == set()
    # An earlier test's file may have been closed meanwhile, as garbage.
    assert after.pop("descriptors") <= before.pop("descriptors")
    assert after == before
