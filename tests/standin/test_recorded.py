"""Holds the stand-in's outputs and exit codes to those of a real OpenPBS."""

import os
import re
import signal
from pathlib import Path

import pytest

from pbsreset.standin.installation import StandIn
from pbsreset.standin.layout import HOST
from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.standin.driving import daemons, needs_root, qmgr, start, submit

RECORDED = Path(__file__).parents[1] / "data" / "recorded"


def as_on_u2(pbs, text):
    return re.sub(rf"(?<=[@=])({re.escape(HOST)})\b", "u2", text.replace(pbs.server, "u2"))


def check(pbs, file, code, *command, user=None):
    result = pbs.run(*command, check=False, user=user)
    seen = [as_on_u2(pbs, stream) for stream in (result.stdout, result.stderr)]
    recorded = (RECORDED / file).read_text().replace("alice", user or "alice")
    assert seen == (["", recorded] if file.endswith(".stderr") else [recorded, ""])
    assert result.returncode == code


@pytest.fixture(scope="module")
def busy():
    """Job 0 has finished, 1 runs, 2[] has three of four running, and 3 to 7 wait."""
    with StandIn() as pbs:
        qmgr(pbs, "set server job_history_enable=True")
        submit(pbs, "-W", "block=true", script="true")
        running = start(pbs)
        start(pbs, "-J", "1-4", sleepers=3)
        for options in ([], ["-h"], ["-W", f"depend=afterok:{running}"], ["-h"], ["-a", "2359"]):
            submit(pbs, *options)
        yield pbs


@pytest.fixture(scope="module")
def serverless():
    with StandIn() as pbs:
        os.kill(server := daemons(pbs)["pbs_server"], signal.SIGKILL)
        wait_until(lambda: not is_alive(server), "the server to die")
        yield pbs


@pytest.mark.parametrize("options", ["", "-T", "-x", "-x -T", "-s R", "-T -s R"])
def test_qselect(busy, options):
    file = "qselect" + options.replace(" -", "-").replace(" ", "-") + ".txt"
    check(busy, file, 0, "qselect", *options.split())


def test_server_counters(busy):
    recorded = (RECORDED / "qstat-Bf.txt").read_text().replace("\n\t", "")
    counters = re.compile(r"^    (?:total_jobs|state_count|server_state|pbs_version) = .*", re.M)
    seen = counters.findall(busy.run("qstat", "-Bf").stdout)
    assert len(seen) == 4
    assert sorted(seen) == sorted(counters.findall(recorded))


def test_files_of_the_mom(busy):
    # The recorded jobs were commands, and so had no script file.
    names = sorted(name for name in os.listdir(busy.home / "mom_priv/jobs") if name[-3:] != ".SC")
    assert as_on_u2(busy, " ".join(names)) == " ".join(
        (RECORDED / "mom-jobs.txt").read_text().split()
    )


def test_refused_deletions(busy):
    check(busy, "qdel-unknown.stderr", 153, "qdel", "999")
    check(busy, "qdel-finished.stderr", 35, "qdel", "0")
    check(busy, "qmgr-delete-busy-queue.stderr", 179, "qmgr", "-c", "delete queue workq")
    check(busy, "qmgr-delete-busy-node.stderr", 179, "qmgr", "-c", f"delete node {HOST}")


def test_mixed_list_gives_one_code_and_deletes_what_it_can(pbs):
    qmgr(pbs, "set server job_history_enable=True")
    finished = submit(pbs, "-W", "block=true", script="true")
    check(pbs, "qdel-mixed.stderr", 35, "qdel", "999", submit(pbs, "-h"), finished)
    assert pbs.run("qselect").stdout == ""


@needs_root
def test_refusals_to_an_ordinary_user(busy):
    check(busy, "qdel-other-user.stderr", 159, "qdel", "1", user="nobody")
    switch_off = "set server scheduling=false"
    check(busy, "qmgr-not-manager.stderr", 159, "qmgr", "-c", switch_off, user="nobody")
    check(busy, "qmgr-list-hook-not-root.stderr", 0, "qmgr", "-c", "list hook", user="nobody")


def test_no_nodes(pbs):
    qmgr(pbs, f"delete node {HOST}")
    check(pbs, "pbsnodes-no-nodes.stderr", 1, "pbsnodes", "-av")


@pytest.mark.parametrize(
    ("code", "command"),
    [
        (255, ["qstat"]),
        (162, ["qselect"]),
        (1, ["pbsnodes", "-av"]),
        (3, ["qmgr", "-c", "list server"]),
        (162, ["qdel", "1"]),
        (162, ["pbs_rstat", "-f"]),
    ],
)
def test_server_down(serverless, code, command):
    check(serverless, f"{command[0]}-server-down.stderr", code, *command)


def test_init_script_exits_0_with_the_server_down(serverless):
    recorded = (RECORDED / "init-status-server-down.txt").read_text()
    result = serverless.run("pbs_init.d", "status", check=False)
    assert re.sub(r"\d+", "N", result.stdout) == re.sub(r"\d+", "N", recorded)
    assert result.returncode == 0
