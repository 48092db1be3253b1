"""Saving, comparing and returning, on the stand-in or the real OpenPBS."""

import os
import signal
from pathlib import Path

import pytest

import pbsreset
from pbsreset.errors import ResetFailed
from pbsreset.plugin import Costs
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.testing.contract.lab import is_alive, wait_until


def kill(site, daemon):
    pid = site.lab.daemon_pids()[daemon]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), f"{daemon} to die")


@pytest.mark.standin
def test_diff_says_what_differs_and_exits_with_1(site):
    lab = site.lab
    assert lab.pbsreset("baseline", "save", "saved").code == 0
    assert lab.pbsreset("baseline", "diff", "saved")[:2] == (0, "")
    site.qmgr("set server log_events=2047", "create queue extra")
    site.append("sched_priv/sched_config", "strict_ordering: True ALL\n")
    diff = lab.pbsreset("baseline", "diff", "saved")
    assert diff.code == 1
    assert sorted(diff.out.splitlines()) == [
        "queue extra: added",
        f"sched_priv/sched_config on {os.uname().nodename}: added 1 line "
        "(not shown, since not every user may read it)",
        "server: log_events is '2047', was '511'",
    ]


@pytest.mark.thorough
def test_jobs_and_reservations_are_left_alone_by_a_save_and_never_come_back(site):
    lab = site.lab
    lab.start(), lab.submit(state="held"), lab.reserve(3600)
    before = lab.jobs(), lab.reservations(), lab.processes(), lab.daemon_pids()
    site.save(copy=True)
    assert (lab.jobs(), lab.reservations(), lab.processes(), lab.daemon_pids()) == before
    pbsreset.reset(scheduler="openpbs")
    assert site.diff() == []
    emptied = site.shown()
    site.reset("restore")
    lab.assert_empty()
    site.assert_shows(emptied)
    assert " resources_assigned.ncpus = 1" not in lab.qmgr("list server") + site.node()
    lab.assert_runs_a_job()


def test_nothing_is_written_without_drift(site):
    def traces():
        log = "".join(file.read_text(errors="replace") for file in site.lab.log_files())
        orders = [log.count(words) for words in ("attributes set", "attributes unset", "HUP")]
        stamps = [(file.stat().st_ino, file.stat().st_ctime_ns) for file in site.files()]
        return orders, log.count("Log opened"), stamps, site.lab.daemon_pids()

    site.save()
    before = traces()
    assert site.reset("auto").steps == ()
    assert traces() == before
    site.lab.submit(state="held")
    site.qmgr("set server comment=changed")
    site.reset()
    assert traces()[1:] == before[1:]


def test_awkward_values_survive_exactly(site):
    site.qmgr("create resource text type=string,flag=h", "create hook awkward event=queuejob")
    site.qmgr("set server resources_available.text=007")
    site.qmgr("set server comment='a, \"b\"'")
    if site.lab.real:
        site.lab.pbs(
            "pbsnodes", "-C", "one\nset server flatuid=True; # Zürich 東京\n\\ 'x'", site.lab.node
        )
        assert "one\nset server" in site.node()
    site.hook_text("awkward", "python", "# é\r\nimport pbs")
    site.hook_text("awkward", "config", "\udcff\n\n")
    site.append("mom_priv/epilogue", "#!/bin/sh\n\0\udcfe\r\n", 0o750)
    site.save()
    saved = site.shown()
    site.qmgr("delete resource text", "delete hook awkward", "unset server comment")
    site.qmgr(f"set node {site.lab.node} comment=plain")
    (site.home / "mom_priv/epilogue").unlink()
    site.reset()
    site.assert_shows(saved)


@pytest.mark.standin
def test_a_link_that_replaced_a_file_is_not_written_through(site):
    site.append("mom_priv/prologue", "#!/bin/sh\n", 0o755)
    site.save()
    own, prologue = site.lab.scratch / "own", site.home / "mom_priv/prologue"
    own.write_text("the user's own")
    prologue.unlink()
    prologue.symlink_to(own)
    site.reset()
    assert (own.read_text(), prologue.read_text()) == ("the user's own", "#!/bin/sh\n")


def test_a_paused_hook_and_scheduling_end_as_the_baseline_has_them(site):
    site.lab.hook("tick", "periodic", "import pbs\n", freq=3000)
    site.save()
    saved = site.shown()
    site.qmgr("set server comment=changed")
    site.reset()
    site.assert_shows(saved)
    site.qmgr("set server scheduling=False", "set hook tick enabled=false")
    site.save("off")
    off = site.shown()
    site.reset()
    site.assert_shows(saved)
    site.reset(name="off")
    site.assert_shows(off)


def test_a_daemon_left_with_old_settings_by_an_interruption_is_restarted(site, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    site.save()
    site.append("sched_priv/sched_config", "strict_ordering: True ALL\n")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(config_files, "reload", interrupted)
        site.reset()
    scheduler = site.lab.daemon_pids()["pbs_sched"]
    (line,) = site.diff()
    assert "sched_config" in line and "rewritten" in line
    site.reset()
    assert site.lab.daemon_pids()["pbs_sched"] != scheduler


@pytest.mark.parametrize("corrupt", [False, True], ids=["dead server", "corrupt datastore"])
def test_restore_needs_no_server(site, corrupt):
    site.lab.hook("kept", "queuejob", "import pbs  # a mark\n")
    site.save(copy=True)
    saved = site.shown()
    site.qmgr("create queue extra")
    site.lab.start()
    kill(site, "pbs_server")
    for file in (site.home / "datastore").rglob("*") if corrupt else ():
        if file.is_file() and file.parent.name in ("global", "datastore") and not file.suffix:
            file.write_bytes(b"rubbish")
    report = site.reset("auto")
    assert (report.strategy, report.reason) == ("restore", "the server does not answer")
    site.lab.assert_empty()
    site.assert_shows(saved)
    described = Path(report.archive, "configuration.txt").read_text()
    assert described.startswith("# Incomplete") and "by_queue" in described
    assert "# a mark" in described


def test_auto_falls_back_to_restore_when_the_live_route_cannot_get_there(site):
    site.save(copy=True)
    saved = site.shown()
    # No order takes a configuration file from a built-in hook, which cannot be deleted either.
    name = "PBS_alps_inventory_check" if site.lab.real else "PBS_power"
    site.hook_text(name, "config", "{}", kind="pbshook")
    with pytest.raises(ResetFailed, match=f"pbshook {name} configuration: added"):
        site.reset()
    report = site.reset("auto")
    assert report.strategy == "restore" and "gave way" in report.reason
    site.assert_shows(saved)


@pytest.mark.parametrize(("copy", "route"), [("whole", "restore"), ("damaged", "fast-kill")])
def test_auto_gives_up_slow_deletes_only_for_a_usable_copy(site, monkeypatch, copy, route):
    site.save(copy=True)
    saved = site.shown()
    if copy == "damaged":
        [file] = site.state.glob("baselines/*.copy")
        file.write_bytes(bytes(file.stat().st_size))
    site.lab.submit(count=5, state="held")
    site.qmgr("set server log_events=2047")
    # By these estimates the deletes are free, and by any real pace they take longer than restore.
    costs = Costs(force_running=0, force_queued=0, restore=1e-9, fixed=1e-10)
    monkeypatch.setattr("pbsreset.schedulers.openpbs.scheduler._COSTS", costs)
    monkeypatch.setattr("pbsreset.schedulers.openpbs.jobs._IDS_PER_REQUEST", 2)

    report = site.reset("auto")

    assert (report.strategy, report.jobs_removed, report.warnings) == (route, 5, ())
    assert ("gave way" in report.reason) == (route == "restore")
    site.lab.assert_empty()
    site.assert_shows(saved)


def test_the_first_wipe_remembers_the_defaults(site):
    def change():
        site.qmgr("create queue extra", "set server comment=changed", "create hook extra")
        site.hook_text("extra", "python", "import pbs  # a mark\n")
        site.append("mom_priv/prologue", "#!/bin/sh\n", 0o755)

    change()
    first = pbsreset.reset(preserve_state=False, scheduler="openpbs")
    assert first.strategy == "wipe"
    described = Path(first.archive, "configuration.txt").read_text()
    assert "[queue extra]" in described and "# a mark" in described
    if site.lab.real:
        site.await_hook_copies()
    wiped = site.shown()
    change()
    assert pbsreset.reset(preserve_state=False, scheduler="openpbs").archive is None
    site.assert_shows(wiped)
    assert pbsreset.list_baselines(scheduler="openpbs") == []


@pytest.mark.real("openpbs")
@pytest.mark.long
def test_the_archive_has_the_settings_of_a_server_that_is_only_slow(site):
    lab, begun = site.lab, site.lab.scratch / "begun"
    site.save(copy=True)
    site.qmgr("set server comment=precious")
    lab.hook("slow", "queuejob", f"import time\nopen('{begun}', 'w').close()\ntime.sleep(3)\n")

    def hold_the_server_up(step):
        if step == "archive the configuration":
            lab.spawn(lab.bin / "qsub", "-f", "-h", "--", "/bin/true", user=lab.user)
            wait_until(begun.exists, "the hook to begin")

    report = pbsreset.reset(
        "restore", baseline="saved", scheduler="openpbs", progress=hold_the_server_up
    )

    assert begun.exists() and "precious" in Path(report.archive, "configuration.txt").read_text()
