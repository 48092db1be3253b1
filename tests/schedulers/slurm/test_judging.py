"""Which files count as edited, and who took a node out of use, with no Slurm installed."""

import os
from datetime import datetime, timedelta, timezone

import pytest

from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.onhost import edits
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.testing.contract.lab import wait_until


def write_after(earlier, file, text=""):
    """File times are coarse, so write until this one's is the later."""

    def is_later():
        file.write_text(text)
        return file.stat().st_ctime > earlier.stat().st_ctime + 0.002

    wait_until(is_later, "the clock")
    return file


def test_a_companion_is_unread_from_its_change_until_a_start_or_a_reconfiguration(tmp_path):
    conf, started, log = (tmp_path / name for name in ("slurm.conf", "last_config_lite", "log"))
    conf.write_text(f"StateSaveLocation={tmp_path}\nSlurmctldLogFile={log}\nTopologyPlugin=tree\n")
    layout = SlurmLayout(str(conf), False, "/nowhere", True, ["n"])
    topology = write_after(conf, tmp_path / "topology.conf")
    write_after(topology, started)
    write_after(started, conf, conf.read_text())
    assert edits.unread(layout) == []

    os.utime(write_after(started, topology), (0, 0))
    assert edits.unread(layout) == [str(topology)]

    def line(text, hours_ago=0):
        in_tokyo = datetime.now(timezone.utc) + timedelta(hours=9 - hours_ago)
        return f"[{in_tokyo.isoformat(timespec='milliseconds')[:23]}] {text}\n"

    reading = "read_slurm_conf: backup_controller not specified"
    write_after(topology, log, line(reading, hours_ago=1) + line("an hour later"))
    assert edits.unread(layout) == [str(topology)]
    write_after(topology, log, line(reading))
    assert edits.unread(layout) == []

    topology.unlink()
    assert edits.unread(layout) == [str(topology)]


def test_only_an_include_that_is_nowhere_is_missing(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "slurm.conf").write_text("Include d/a.conf\n# Include old.conf\n")
    (tmp_path / "d/a.conf").write_text("Include b.conf\nInclude d/b.conf\n")
    (tmp_path / "d/b.conf").touch()
    conf = Conf(str(tmp_path / "slurm.conf"))
    assert conf.missing() == ""

    (tmp_path / "d/b.conf").unlink()
    assert conf.missing().endswith(f"lacks {tmp_path}/d/b.conf")


@pytest.mark.parametrize(
    ("judge", "reason"),
    [
        (runtime.is_lost, "Not responding"),
        (runtime.is_lost, "Node unexpectedly rebooted"),
        (runtime.is_out_for_a_fault, "Epilog error"),
        (runtime.is_out_for_a_fault, "batch job complete failure"),
        (runtime.is_out_for_a_fault, "Kill task failed (JobId=1 StepId=0)"),
    ],
)
def test_a_reason_that_only_begins_like_slurms_is_the_sites(judge, reason):
    assert judge({"State": "DOWN", "Reason": reason})
    assert not judge({"State": "DOWN", "Reason": f"{reason}: ticket 12, keep down"})


@pytest.mark.parametrize(
    ("state", "hours_idle", "hours_up", "limits", "is_requested"),
    [
        ("IDLE", 0, 9, ["7200 sec"], False),
        ("IDLE+POWER_DOWN", 3, 9, ["7200 sec"], True),
        ("IDLE+POWERING_DOWN", 0, 9, ["7200 sec"], True),
        ("IDLE+POWERING_DOWN", 3, 9, ["7200 sec"], False),
        ("IDLE+POWERING_DOWN", 0, None, ["7200 sec"], False),
        ("IDLE+POWERED_DOWN", None, 0, ["7200 sec"], True),
        ("IDLE+POWERED_DOWN", None, 9, ["7200 sec"], False),
        ("IDLE+POWERED_DOWN", None, 9, ["INFINITE", "7200"], False),
        ("IDLE+POWERED_DOWN", None, 9, ["INFINITE", "GLOBAL"], True),
    ],
)
def test_a_node_that_may_have_idled_was_not_powered_down_on_request(
    state, hours_idle, hours_up, limits, is_requested
):
    def ago(hours):
        return "None" if hours is None else f"{datetime.now() - timedelta(hours=hours):%FT%T}"

    node = {"State": state, "LastBusyTime": ago(hours_idle), "SlurmdStartTime": ago(hours_up)}
    settings, *partitions = ({"SuspendTime": one, "BOOT_TIME": ago(0)} for one in limits)
    assert runtime.was_power_down_requested(node, settings, partitions) == is_requested


def test_a_value_that_did_not_come_back_is_a_loss():
    earlier = {"node n": {"Weight": "5", "Power": "down on request"}, "partition p": {}}
    assert runtime.losses(earlier, {"node n": {"Weight": "1"}}) == [
        "node n has Weight=1, and had Weight=5",
        "partition p has gone",
    ]
