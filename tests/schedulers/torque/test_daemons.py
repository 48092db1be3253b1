"""Health, repair, guards and wipes on a real Torque."""

import os
import re
import shlex
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import everything, files_under, whole_lines
from tests.labs.torque import DAEMONS

pytestmark = pytest.mark.real("torque")

_LONG = pytest.mark.long


def kill(lab, daemon):
    pid = lab.daemon_pids()[daemon]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), f"{daemon} to die")


def save_np(lab):
    """Put the node's np into its file, as a site must. The server keeps qmgr's only in memory."""
    nodes = lab.home / "server_priv/nodes"
    (np,) = re.findall(r"np = (\d+)", lab.configuration())
    nodes.write_text(re.sub(r"\bnp=\d+", f"np={np}", nodes.read_text()))


@pytest.mark.parametrize(
    ("daemon", "fate"),
    [
        pytest.param(daemon, fate, marks=[] if (daemon, fate) == ("trqauthd", "dead") else _LONG)
        for daemon in DAEMONS
        for fate in ("dead", "frozen")
    ],
)
def test_an_ailing_daemon_is_named_and_brought_back(lab, daemon, fate):
    save_np(lab)
    lab.start()
    before = lab.configuration()
    if fate == "dead":
        kill(lab, daemon)
    else:
        os.kill(lab.daemon_pids()[daemon], signal.SIGSTOP)

    status = lab.pbsreset("status", "--json")
    report = lab.reset("--timeout", "90")

    assert status.code == 1 and [one["part"] for one in status.json["problems"]] == [daemon]
    assert len(report["repaired"]) == 1 and daemon in report["repaired"][0]
    lab.assert_empty()
    assert lab.configuration() == before
    lab.assert_runs_a_job()


@_LONG
@pytest.mark.parametrize(
    "route", [["--strategy", "wipe"], ["--strategy", "qdel", "--baseline", "site"]], ids=" ".join
)
def test_an_unsaved_np_outlives_a_reset_that_is_killed_as_it_stops_the_server(lab, route):
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")
    save_np(lab)
    lab.qmgr(f"set node {lab.node} np = 77")
    assert "np=77" not in (lab.home / "server_priv/nodes").read_text()
    lab.reset("baseline", "save", "site")
    # The server reads this file only as it starts, so a return to the baseline restarts it.
    lab.write("pbs_environment", (lab.home / "pbs_environment").read_text() + "ADDED=1\n")
    server = lab.daemon_pids()["pbs_server"]
    with lab.spawn(*lab.command(*route), stdout=subprocess.DEVNULL) as first:
        while is_alive(server):
            assert first.poll() is None
        first.kill()
    has_begun_anew = not (lab.home / "mom_priv/config").exists()

    lab.reset()

    assert has_begun_anew or "np = 77\n" in lab.configuration()


@_LONG
def test_a_private_torques_cpus_outlive_its_server(lab):
    script = f"""
        kill -9 $(cat $PBS_SERVER_HOME/server_priv/server.lock)
        while qstat -B >/dev/null 2>&1; do :; done
        {shlex.join(lab.command())} && pbsnodes
    """
    words = [*lab.command("private", "--cpus", "77"), "--", "sh", "-c", script]
    assert "np = 77\n" in lab.run(*words).out


@pytest.mark.usefixtures("guarded")
def test_another_execution_host_is_guarded_and_never_passed_in_silence(lab):
    lab.start()
    processes = lab.processes()
    # With the server frozen, the nodes are read from its file.
    os.kill(lab.daemon_pids()["pbs_server"], signal.SIGSTOP)
    nodes = lab.home / "server_priv/nodes"
    before = nodes.read_text()
    try:
        nodes.write_text(before + "far.invalid np=1\n")
        refused = lab.pbsreset()
        status = lab.pbsreset("status", "--json", "--remote-command", "none")
    finally:
        nodes.write_text(before)

    assert refused.code == 3 and "far.invalid" in refused.err
    assert list(status.json["uninspected_hosts"]) == ["far.invalid"]
    assert lab.processes() == processes


def test_a_home_that_may_be_another_schedulers_is_not_wiped(lab):
    lab.write("pbs_version", "23.06.06\n")
    lab.submit(state="held")
    before = everything(lab)

    outcome = lab.pbsreset("--strategy", "wipe")

    assert outcome.code == 3 and "OpenPBS" in outcome.err
    assert everything(lab) == before


def test_a_wipe_is_refused_while_another_program_has_the_servers_port(lab):
    kill(lab, "pbs_server")
    database = (lab.home / "server_priv/serverdb").read_bytes()

    def listener():
        # The killed server's threads let go of the port a moment after it has died.
        with suppress(OSError):
            return socket.create_server(("", 15001))

    with wait_until(listener, "the port"):
        daemons = lab.daemon_pids()
        outcome = lab.pbsreset("--strategy", "wipe")

    assert outcome.code == 3 and "another program has the server's port, 15001" in outcome.err
    assert (lab.home / "server_priv/serverdb").read_bytes() == database
    assert lab.daemon_pids() == daemons


def _has_begun(lab, stage):
    serverdb = lab.home / "server_priv/serverdb"
    return {
        "stopping": lambda: len(lab.daemon_pids()) < len(DAEMONS),
        "clearing": lambda: not (lab.home / "mom_priv/config").exists(),
        "creating": lambda: not (lab.home / "mom_priv/config").exists() and serverdb.exists(),
    }[stage]


@pytest.mark.parametrize(
    "stage", ["clearing", *(pytest.param(one, marks=_LONG) for one in ("stopping", "creating"))]
)
def test_a_killed_wipe_is_finished_by_the_next(lab, stage):
    lab.start()
    lines, archives = whole_lines(lab.log_files()), lab.scratch / "archives"
    wipe = ["--strategy", "wipe", "--archive-dir", archives]
    has_begun = _has_begun(lab, stage)
    with lab.spawn(*lab.command(*wipe), stdout=subprocess.DEVNULL) as first:
        while not has_begun():
            assert first.poll() is None
        first.kill()

    lab.reset(*wipe)

    lab.assert_empty()
    assert lab.node_is_free() and lab.configuration() == lab.default_configuration()
    assert lines - whole_lines(files_under(archives)) == set()
    lab.assert_runs_a_job()


@_LONG
def test_a_wipe_cures_a_server_that_cannot_start(lab):
    lab.start()
    kill(lab, "pbs_server")
    (lab.home / "server_priv/serverdb").write_text("<damaged")

    lab.reset("--strategy", "wipe")

    lab.assert_empty()
    lab.assert_runs_a_job()


@_LONG
def test_the_canary_copes_with_a_server_that_keeps_no_completed_jobs(lab):
    lab.set_server("keep_completed", "0")
    lab.reset("wait", "--canary")
    lab.assert_empty()


@_LONG
@pytest.mark.parametrize(
    ("setting", "undo", "cause"),
    [
        ("started = False", "set queue batch started = True", "no queue is both enabled and"),
        ("max_running = 0", "unset queue batch max_running", "did not finish"),
    ],
    ids=["stopped", "full"],
)
def test_a_canary_that_cannot_run_fails_and_goes(lab, setting, undo, cause):
    lab.qmgr(f"set queue batch {setting}", undo=undo)

    outcome = lab.pbsreset("wait", "--canary", "--timeout", "10")

    assert outcome.code == 1 and cause in outcome.err
    lab.assert_empty()
