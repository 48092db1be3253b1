"""No journal and no lock stops every later reset."""

import json
import os
import pwd
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset.core.journal import Journal
from pbsreset.testing.contract.lab import wait_until
from tests.core.test_formats import JOURNAL, put


def journal_of(toy, **parts):
    sound = JOURNAL | {"home": str(toy.home), "hosts": [], "marks": {}, "unfinished": None}
    return put(Path(f"{toy.home}.pbsreset/journal.json"), sound | parts)


def fifo(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def folder(path):
    path.unlink()
    path.mkdir()


DAMAGES = {
    "cut": lambda path: path.write_text(path.read_text()[:50]),
    "a list": lambda path: path.write_text("[]"),
    "huge": lambda path: os.truncate(path, 1 << 34),
    "writable by all": lambda path: path.chmod(0o666),
    "a FIFO": fifo,
    "a folder": folder,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_journal_is_set_aside_and_the_reset_goes_on(toy, damage):
    path = journal_of(toy)
    DAMAGES[damage](path)
    outcome = toy.run()
    assert outcome.code == 0 and "set aside" in outcome.err
    assert toy.state() == (0, "on") and not os.path.lexists(path)
    assert len(list(path.parent.glob("journal.json.damaged-*"))) == 1


def test_the_sound_part_of_a_journal_is_used_but_a_dry_run_moves_nothing(toy):
    (toy.home / "scheduling").write_text("off")
    path = journal_of(toy, marks={"node1": [1]})
    assert toy.run("--dry-run").code == 0 and os.listdir(path.parent) == [path.name]
    assert "no valid marks" in toy.run().err
    assert toy.state() == (0, "on")


def spoiled(value, draw):
    """With one part, at any depth, replaced by something else."""
    if isinstance(value, (dict, list)) and value and draw.random() < 0.8:
        value = value.copy()
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoiled(value[key], draw)
        return value
    return draw.choice([None, 0, "text", [], [[]], {}, {"key": 1}, [None] * 9])


def test_whatever_shape_a_journal_has_what_is_taken_from_it_is_sound(tmp_path, monkeypatch):
    monkeypatch.delenv("PBSRESET_STATE_DIR", raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    draw, home = random.Random(3), tmp_path / "home"
    for _ in range(300):
        put(
            Path(f"{home}.pbsreset/journal.json"),
            json.dumps(spoiled(JOURNAL | {"home": str(home)}, draw)),
        )
        journal = Journal.open(home)
        values = [value for section in journal.settings.values() for value in section.values()]
        marks = [mark for marks in journal.marks.values() for mark in marks]
        assert all(value is None or isinstance(value, str) for value in values)
        assert all(isinstance(name, str) for name in [*journal.hosts, *(one.job for one in marks)])
        assert all(pid + started >= 0 for mark in marks for pid, started in mark.processes)
        assert not journal.unfinished or isinstance(journal.unfinished.strategy, str)


def test_a_host_that_is_no_node_any_more_leaves_the_journal(toy):
    path = journal_of(toy, hosts=JOURNAL["hosts"], marks=JOURNAL["marks"])
    outcome = toy.run("--remote-command", "none")
    assert outcome.code == 0 and "node1 is not in use any more" in outcome.err
    assert toy.state() == (0, "on") and not path.exists()


def test_a_replacement_that_cannot_be_finished_names_the_way_out(toy):
    journal_of(toy, unfinished=JOURNAL["unfinished"] | {"strategy": "uninstalled"})
    (toy.home / "1.job").unlink()
    toy.install("ailing", _AILING, schedulers={"ailing": "ailing:Ailing"})
    outcome = toy.run(scheduler="ailing")
    assert outcome.code == 3 and "--strategy wipe" in outcome.err


def test_with_server_only_a_replacement_on_several_hosts_is_left_for_a_full_reset(toy):
    old_home = {"token": "ab", "whole": True, "settings": {}}
    path = journal_of(toy, hosts=["node1"], unfinished=JOURNAL["unfinished"], old_home=old_home)
    toy.install("ailing", _AILING, schedulers={"ailing": "ailing:Ailing"})
    before = path.read_text()
    outcome = toy.run("--server-only", "--server", "toyserver", scheduler="ailing")
    assert outcome.code == 3 and "without --server-only" in outcome.err
    assert toy.state() == (3, "on") and path.read_text() == before


def test_one_users_reset_keeps_what_a_killed_reset_knew_of_other_jobs(toy):
    me = pwd.getpwuid(os.geteuid()).pw_name
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"SECRET": str(toy.home)}) as orphan:
        marks = [["1", me, [], [], []], ["2", "other", [f"SECRET={toy.home}"], [], []]]
        journal_of(toy, marks={socket.gethostname(): marks})
        assert toy.run("--user", me).code == 0 and orphan.poll() is None
        assert toy.run().code == 0 and orphan.poll() == -signal.SIGKILL


def test_a_reset_of_reservations_spares_the_jobs_that_a_failed_reset_knew_of(toy):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"SECRET": str(toy.home)}) as job:
        journal_of(toy, marks={socket.gethostname(): [["2", "", [f"SECRET={toy.home}"], [], []]]})
        assert toy.run("--only", "reservations").code == 0 and job.poll() is None
        assert toy.run().code == 0 and job.poll() == -signal.SIGKILL


_AILING = """
import toy, pbsreset
class Ailing(toy.Toy):
    def health(self):
        return [pbsreset.Problem("daemon", "not running")]
"""
# Forks in the midst of a reset, and then ends as its argument says. The child outlives it.
_FORKING = """
import os, signal, sys, pbsreset
def progress(text):
    if text == "pause scheduling":
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        if sys.argv[1] != "return":
            os.kill(os.getpid(), getattr(signal, sys.argv[1]))
pbsreset.reset(scheduler="toy", progress=progress)
"""


@pytest.fixture
def forking(toy):
    def start(ending):
        words = [sys.executable, "-c", _FORKING, ending]
        started.append(subprocess.Popen(words, env=os.environ | toy.environment, stdin=-1))
        return started[0]

    started = []
    yield start
    with started[0]:
        started[0].kill()


@pytest.mark.parametrize("ending", ["return", "SIGKILL"])
def test_a_process_forked_during_a_reset_does_not_keep_the_lock(toy, forking, ending):
    forking(ending).wait()
    assert toy.run("--timeout", "10").code == 0


@pytest.mark.long
def test_a_suspended_reset_is_named_and_not_waited_for(toy, forking):
    holder = forking("SIGSTOP")
    wait_until(lambda: ") T " in Path(f"/proc/{holder.pid}/stat").read_text(), "it to stop")
    outcome = toy.run()
    assert outcome.code == 1 and str(holder.pid) in outcome.err and "suspended" in outcome.err
    holder.send_signal(signal.SIGCONT)
    assert holder.wait() == 0
