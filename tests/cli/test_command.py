"""The command line: its help, its errors, its JSON and its streams."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from pbsreset.cli import arguments
from pbsreset.cli.main import main
from pbsreset.testing.contract.lab import Outcome, wait_until

PROMISED = {"ok", "strategy", "reason", "jobs_removed", "processes_killed", "seconds", "archive"}


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs in this process, which is quicker, and finds no scheduler."""
    monkeypatch.setenv("PBS_CONF_FILE", str(tmp_path / "missing.conf"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(text):
        try:
            code = main(["--scheduler", "openpbs", *shlex.split(text)])
        except SystemExit as leaving:
            code = leaving.code
        return Outcome(code, *capsys.readouterr())

    return run


def test_the_help_has_examples_that_parse(command):
    outcome = command("--help")
    examples = re.findall(r"^  pbsreset(.*?)  ", outcome.out, re.MULTILINE)
    assert outcome.code == 0 and len(examples) >= 5 and "exit codes" in outcome.out
    assert len({str(arguments.parse(example.split())) for example in examples}) == len(examples)


@pytest.mark.parametrize("name", ["status", "wait", "strategies", "baseline save", "prune", "demo"])
def test_each_command_has_help(command, name):
    outcome = command(f"{name} --help")
    assert outcome.code == 0 and outcome.out.startswith(f"usage: pbsreset {name}")


def test_the_version_is_printed(command):
    assert re.fullmatch(r"pbsreset \d+\.\d+\S*\n", command("--version").out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--preserve-state --no-preserve-state", "not allowed with"),
        ("--baseline a --no-preserve-state", "not allowed with"),
        ("--strategy wipe --preserve-state", "wipe cannot keep the configuration"),
        ("--strategy wipe --baseline a", "wipe cannot return to a saved state"),
        ("--strategy restore --preserve-state", "it can only reach the defaults"),
        ("--user root --no-preserve-state", "--user leaves the rest alone"),
        ("--user root --strategy wipe", "--user leaves the rest alone"),
        ("--only jobs --baseline a", "--only leaves the rest alone"),
        ("--only everything", "jobs or reservations"),
        ("--only ''", "jobs or reservations"),
        ("--strategy quick", "choose from auto, fast-kill"),
        ("--strategy ''", "no strategy ''"),
        ("--scheduler lsf", "no scheduler 'lsf'"),
        ("--user no-such-user", "no user 'no-such-user'"),
        ("--user ''", "no user ''"),
        ("--threshold -1", "--threshold must be 0 or more"),
        ("--threshold 1.5", "--threshold"),
        *((f"--timeout={value}", "--timeout") for value in ("0", "-1", "nan", "inf", "5m")),
        *((f"--kill-rate={value}", "--kill-rate") for value in ("0", "nan", "inf")),
        ("--baseline ../up", "not a baseline name"),
        ("--baseline ''", "not a baseline name"),
        ("baseline save _defaults", "not a baseline name"),
        ("baseline", "required"),
        ("--remote-command ''", "it is empty"),
        ('--remote-command "ssh \'open"', "No closing quotation"),
        ("--archive-dir ''", "it is empty"),
        ("--dry", "there is no option --dry; did you mean --dry-run?"),
        ("--basline site", "there is no option --basline; did you mean --baseline?"),
        ("stauts", "has no command 'stauts'; did you mean status?"),
        ("baseline exprot a b", "has no command 'exprot'; did you mean export?"),
        ("wipe", "did you mean --strategy wipe?"),
        ("--strategy fastkill", "did you mean fast-kill?"),
        ("status --canary", "--canary does not go with status"),
        ("--server-only --remote-command rsh", "drop it or --remote-command"),
        ("--dry-run prune --keep 0", "--dry-run does not go with prune"),
        ("--dry-run baseline delete a", "--dry-run does not go with baseline"),
        ("prune", "--keep"),
        ("prune --keep -1", "--keep must be 0 or more"),
    ],
)
def test_bad_usage_is_explained(command, words, message):
    plain, as_json = command(words), command(f"--json {words}")
    assert (plain.code, plain.out, as_json.code) == (2, "", 2)
    assert plain.err.startswith("pbsreset: error: ") and plain.err.count("\n") == 1
    assert message in plain.err and message in as_json.json["error"]
    assert as_json.json.keys() >= PROMISED and as_json.json["ok"] is False


@pytest.mark.parametrize("words", ["", "status", "wait", "baseline list", "prune --keep 1"])
def test_a_missing_installation_is_refused(command, words):
    outcome = command(f"{words} --json")
    assert outcome.code == 3 and "missing.conf" in outcome.json["error"]
    assert outcome.json.keys() >= PROMISED and outcome.err.startswith("pbsreset: refused: ")


def test_control_characters_never_reach_the_terminal(command):
    assert "\x1b" not in command("'--\x1b[2J'").err


def test_a_timeout_gives_one_object_that_names_the_wait(toy):
    outcome = toy.run("--timeout", "3", "--json", environment={"TOY_STUCK": "1"})
    assert outcome.code == 1 and outcome.json.keys() >= PROMISED
    assert "timed out waiting for 3 jobs" in outcome.json["error"]
    assert toy.state() == (3, "on")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_gives_one_object(toy, number):
    # A shell's background job inherits ignored signals.
    reset_signal = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with toy.spawn("--json", environment={"TOY_SECONDS": "60"}, **reset_signal) as process:
        wait_until(lambda: toy.state() == (3, "off"), "scheduling to be paused")
        process.send_signal(number)
        report = json.loads(process.communicate(timeout=30)[0])
    assert process.returncode == 1 and report.keys() >= PROMISED
    assert "interrupted" in report["error"] and toy.state() == (3, "on")


@pytest.mark.parametrize("redirect", [">&-", "<&- >&- 2>&-", ">/dev/full", ">/dev/full 2>&1"])
def test_a_reset_succeeds_with_nowhere_to_print(toy, redirect):
    outcome = toy.run("--json", redirect=redirect)
    assert outcome.code == 0 and "Exception" not in outcome.err
    assert toy.state() == (0, "on")


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_the_json_is_whole_without_stderr(toy, redirect):
    outcome = toy.run("--strategy", "wipe", "--json", redirect=redirect)
    assert outcome.code == 3 and "wipes" in outcome.json["error"]


def test_a_reader_that_has_left_causes_no_message(toy):
    reading, writing = os.pipe()
    os.close(reading)
    outcome = toy.run(stdout=writing)
    os.close(writing)
    assert (outcome.code, outcome.err) == (-signal.SIGPIPE, "") and toy.state() == (0, "on")


def on_a_terminal(toy, typed, *words, **options):
    """The exit code, stdout, and what the terminal that is stdin and stderr showed."""
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    outcome = toy.run(*words, stdin=theirs, stderr=theirs, **options)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    return Outcome(outcome.code, outcome.out, shown.decode())


_INTERRUPTED_AT_AN_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
is_due = lambda event, about: event == "import" and about[0] == "pbsreset.cli.main"
sys.addaudithook(lambda *event: is_due(*event) and signal.raise_signal(signal.SIGINT))
runpy.run_module("pbsreset", run_name="__main__")
"""


def test_ctrl_c_while_it_loads_gives_one_line():
    words = [sys.executable, "-c", _INTERRUPTED_AT_AN_IMPORT, "--version"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "pbsreset: error: interrupted before anything was changed\n"


def test_progress_shows_on_a_terminal(toy):
    outcome = on_a_terminal(toy, b"", "--yes", "--json", environment={"TOY_SECONDS": "1.2"})
    assert outcome.json["ok"] and "s] delete the jobs" in outcome.err
    assert "Go on?" not in outcome.err


def test_without_a_terminal_there_is_one_line_and_no_progress(toy):
    outcome = toy.run(environment={"TOY_SECONDS": "0.7"})
    assert (outcome.code, outcome.err) == (0, "")
    assert re.fullmatch(r"qdel \(.*\): removed 3 jobs, .*verified healthy.*\n", outcome.out)


@pytest.mark.parametrize(("typed", "code", "jobs"), [(b"Y\n", 0, 0), (b"\n", 3, 3), (b"\4", 3, 3)])
def test_a_terminal_is_asked_first(toy, typed, code, jobs):
    outcome = on_a_terminal(toy, typed)
    assert "will destroy" in outcome.err and "3 jobs" in outcome.err
    assert outcome.code == code and toy.state() == (jobs, "on")
