"""Calls on other hosts, with a local command in the place of ssh."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import logs, marks, processes
from pbsreset.transport import remote
from pbsreset.transport.deadline import Deadline
from pbsreset.transport.hosts import Hosts


@pytest.fixture
def login(tmp_path):
    """Makes a command prefix out of shell text, which has the host's name in $HOST."""

    def prefix(text=""):
        script = tmp_path / "log in"
        python = os.path.dirname(sys.executable)
        script.write_text(
            f'HOST=$1; shift; cd "{tmp_path}"; PATH="{python}:$PATH"\n{text}\nexec "$@"\n'
        )
        return f"/bin/sh {shlex.quote(str(script))}"

    return prefix


def hosts_behind(prefix, *names, seconds=60):
    hosts = Hosts(Deadline(seconds), prefix)
    hosts.include(names)
    return hosts


def ask_names(hosts):
    """Each host reads a file of its own."""
    return hosts.each(logs.last_lines, {host: [host] for host in hosts.others})


WRITE_NAME = 'echo "I am $HOST" > "$HOST"'


def test_each_host_gets_its_own_arguments_and_gives_its_own_result(login):
    hosts = hosts_behind(login(WRITE_NAME), "a", "b.example.org", "n01", "10.0.0.1")
    assert ask_names(hosts) == {host: [f"I am {host}"] for host in hosts.others}
    assert hosts.uninspected == {}


def test_this_host_is_called_directly(login):
    hosts = hosts_behind(login(), "a")
    lineages = hosts.everywhere(processes.arguments, os.getpid())
    assert lineages == dict.fromkeys([hosts.here, "a"], processes.arguments(os.getpid()))


def test_the_host_may_stand_anywhere_in_the_prefix(login):
    prefix = f"env NAME=at-{{host}} {login('echo $NAME $HOST > a')} {{host}}"
    assert ask_names(hosts_behind(prefix, "a")) == {"a": ["at-a a"]}


def test_text_crosses_unchanged_and_is_never_run(login, tmp_path):
    name, line = "$(touch ran) `touch ran` '\"\\ é\udcff\n", "ü ☃ pbsreset-message {}"
    (tmp_path / name).write_text(line + "\n")
    assert hosts_behind(login(), "a").each(logs.last_lines, {"a": [name]}) == {"a": [line]}
    assert not (tmp_path / "ran").exists()


def test_large_arguments_and_results_cross(login):
    sent = [marks.Mark(f"{number}.s", "u", [f"SECRET={number:032}"]) for number in range(3000)]
    found = hosts_behind(login(), "a").each(marks.survey, {"a": (sent, "NO_SUCH", None)})
    assert [(job, secrets) for job, _, secrets, *_ in found["a"][0]] == [
        (mark.job, mark.secrets) for mark in sent
    ]


def test_the_far_side_runs_the_code_that_was_sent_and_keeps_no_file(login, tmp_path):
    decoy = tmp_path / "pbsreset"
    decoy.mkdir()
    (decoy / "__init__.py").write_text("raise SystemExit('another version')")
    hosts = hosts_behind(login(f"{WRITE_NAME}; export PYTHONPATH=. TMPDIR=. HOME=."), "a")
    assert ask_names(hosts) == {"a": ["I am a"]}
    assert {path.name for path in tmp_path.rglob("*")} == {"log in", "a", "pbsreset", "__init__.py"}


@pytest.mark.parametrize(
    "chatter",
    [
        "echo Welcome; echo 'stty: not a tty' >&2; printf 'no newline \\377'",
        "echo 'pbsreset-message 1 result is 42'",
        '"$@"; echo Goodbye; exit 1',
        '(for _ in $(seq 3000); do printf noise; done >&2) & "$@"; wait; exit',
        '"$@" | sed -u "s/$/\\r/"; exit',
    ],
)
def test_a_chatty_login_does_not_spoil_the_answer(login, tmp_path, chatter):
    lines = ["x" * 16000]
    (tmp_path / "a").write_text(lines[0])
    assert ask_names(hosts_behind(login(chatter), "a")) == {"a": lines}


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("echo 'No such container: b' >&2; exit 1", "No such container: b"),
        ("echo Welcome; echo 'Permission denied' >&2; echo >&2; exit 255", "Permission denied"),
        ("exit 7", "exit status 7"),
        ("exit 0", "standard input"),
        ("exec </dev/null", "standard input"),
        ("mkdir bare; ln -s $(command -v env) bare; PATH=bare", "python3"),
        ('"$@" | head -c 30; exit', "answer"),
    ],
)
def test_a_host_that_fails_is_named_and_not_asked_again(login, tmp_path, failure, reason):
    prefix = login(f"{WRITE_NAME}; echo $HOST >> calls; if [ $HOST = b ]; then {failure}; fi")
    hosts = hosts_behind(prefix, "a", "b")
    assert ask_names(hosts) == ask_names(hosts) == {"a": ["I am a"]}
    assert list(hosts.uninspected) == ["b"] and reason in hosts.uninspected["b"]
    assert sorted((tmp_path / "calls").read_text().split()) == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("destination", "reason"), [("/no/such", "No such file"), (None, "TypeError")]
)
def test_an_error_on_the_far_side_is_the_reason(login, destination, reason):
    hosts = hosts_behind(login(), "a", "b")
    assert hosts.each(logs.bytes_to_copy, {"a": ([], "/"), "b": ([], destination)}) == {"a": 0}
    assert reason in hosts.uninspected["b"] and "Traceback" not in hosts.uninspected["b"]


def test_an_error_on_this_host_is_raised(login):
    with pytest.raises(FileNotFoundError):
        hosts_behind(login(), "a").everywhere(logs.bytes_to_copy, [], "/no/such")


def test_a_hanging_host_does_not_hold_up_the_others(login, tmp_path):
    prefix = login(f"{WRITE_NAME}; [ $HOST = a ] || {{ echo $$ > pid; exec sleep 60; }}")
    hosts = hosts_behind(prefix, "a", "b", seconds=16)
    assert ask_names(hosts) == {"a": ["I am a"]}
    assert hosts.uninspected == {"b": "no answer within 8 s"}
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_hosts_that_wait_for_their_turn_share_the_time_limit(login, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_FANOUT", 2)
    hosts = hosts_behind(login("echo $HOST >> calls; exec sleep 60"), *"abcdef", seconds=1)
    assert ask_names(hosts) == {} and list(hosts.uninspected) == hosts.others
    assert ask_names(hosts_behind(login(WRITE_NAME), "z")) == {"z": ["I am z"]}
    assert len((tmp_path / "calls").read_text().split()) == 2


@pytest.mark.parametrize("through_ssh", [False, True])
def test_many_hosts_are_served_a_few_at_a_time(login, tmp_path, monkeypatch, through_ssh):
    monkeypatch.setattr(remote, "_FANOUT", 3)
    prefix = login(f'{WRITE_NAME}; echo 1 >> busy; "$@"; echo -1 >> busy; exit')
    if through_ssh:
        ssh = f'#!/bin/sh\nwhile [ $# -gt 2 ]; do shift; done\nexec {prefix} "$1" sh -c "$2"\n'
        (tmp_path / "ssh").write_text(ssh)
        (tmp_path / "ssh").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    hosts = hosts_behind(None if through_ssh else prefix, *(f"n{i:02}" for i in range(7)))
    assert ask_names(hosts) == {host: [f"I am {host}"] for host in hosts.others}
    changes = [int(word) for word in (tmp_path / "busy").read_text().split()]
    assert 1 < max(sum(changes[:end]) for end in range(len(changes))) <= 3


@pytest.mark.parametrize(("prefix", "missing"), [(None, "ssh"), ("no-such-tool", "no-such-tool")])
def test_a_missing_ssh_or_prefix_is_the_reason(tmp_path, monkeypatch, prefix, missing):
    monkeypatch.setenv("PATH", str(tmp_path))
    hosts = hosts_behind(prefix, "a", "b")
    assert list(hosts.everywhere(logs.last_lines, "nothing")) == [hosts.here]
    assert list(hosts.uninspected) == ["a", "b"] and missing in hosts.uninspected["a"]


def test_with_remote_access_off_no_host_is_called():
    hosts = hosts_behind("none", "a")
    assert list(hosts.everywhere(logs.last_lines, "nothing")) == [hosts.here]
    assert hosts.uninspected == {"a": "remote access is switched off"}


@pytest.mark.parametrize("name", ["-v", "a b", "a;b", "n[1-9]", "@group", "a,b"])
def test_what_is_no_host_name_reaches_no_command(login, tmp_path, name):
    hosts = hosts_behind(login("touch called"), name)
    assert ask_names(hosts) == {} and hosts.uninspected == {name: "not a host name"}
    assert not (tmp_path / "called").exists()


def test_calls_work_from_a_thread_and_leave_no_descriptor(login):
    prefix, before = login(WRITE_NAME), len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda host: ask_names(hosts_behind(prefix, host)), "abcd"))
    assert found == [{host: [f"I am {host}"]} for host in "abcd"]
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_call_beside_a_thread_gives_no_warning(login, recwarn):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ask_names, hosts_behind(login(WRITE_NAME), "a")).result()
    assert [str(one.message) for one in recwarn] == []


def test_a_plugins_onhost_may_be_a_single_module(login, monkeypatch):
    monkeypatch.setitem(sys.modules, "plugin.onhost", ModuleType("plugin.onhost"))
    assert ask_names(hosts_behind(login(WRITE_NAME), "a")) == {"a": ["I am a"]}


COUNT_LOGINS = f"{WRITE_NAME}; echo $$ >> logins"


def logins(tmp_path):
    return list(map(int, (tmp_path / "logins").read_text().split()))


def test_a_host_is_logged_in_to_once_for_all_resets_of_a_session(login, tmp_path):
    prefix = login(COUNT_LOGINS)
    with remote.channels_kept_open():
        for _ in range(2):
            with remote.channels_kept_open():
                hosts = hosts_behind(prefix, "a")
                assert ask_names(hosts) == ask_names(hosts) == {"a": ["I am a"]}
        (pid,) = logins(tmp_path)
        assert is_alive(pid)
    assert not is_alive(pid)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_channel_that_broke_between_resets_is_replaced(login, tmp_path, monkeypatch, number):
    monkeypatch.setattr(remote, "_LEAST_SECONDS", 0.2)
    prefix = login(COUNT_LOGINS)
    with remote.channels_kept_open():
        ask_names(hosts_behind(prefix, "a"))
        os.kill(logins(tmp_path)[0], number)
        assert ask_names(hosts_behind(prefix, "a")) == {"a": ["I am a"]}
    assert not any(map(is_alive, logins(tmp_path)))


def test_a_kept_channel_does_not_serve_another_environment(login, monkeypatch):
    prefix = login('echo "$PLACE" > a')
    with remote.channels_kept_open():
        for place in ("one", "another"):
            monkeypatch.setenv("PLACE", place)
            assert ask_names(hosts_behind(prefix, "a")) == {"a": [place]}


def test_ctrl_c_ends_the_call_and_leaves_the_host_reachable(login, tmp_path):
    hosts = hosts_behind(login(f"{COUNT_LOGINS}; OWNER={os.getpid()}; export OWNER"), "a")
    with remote.channels_kept_open():
        with pytest.raises(KeyboardInterrupt):
            hosts.each(os.system, {"a": ["echo $$ >> logins; kill -INT $OWNER; exec sleep 60"]})
        wait_until(lambda: not any(map(is_alive, logins(tmp_path))), "the call to end")
        assert ask_names(hosts) == {"a": ["I am a"]}


def test_the_far_end_goes_when_its_owner_is_killed_though_a_fork_lives_on(login, tmp_path):
    code = f"""
import os, sys
from pbsreset.transport import deadline, hosts, remote
with remote.channels_kept_open():
    far = hosts.Hosts(deadline.Deadline(60), {login(COUNT_LOGINS)!r})
    far.include(["a"])
    far.each(os.getpid, {{"a": []}})
    os.kill(os.getpid(), 9) if os.fork() else sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as owner:
        owner.wait()
        wait_until(lambda: not is_alive(logins(tmp_path)[0]), "the far end to go")


def test_a_host_gets_only_the_modules_that_it_imports_and_only_those_meant_for_it(login):
    hosts = hosts_behind(login(), "a")
    with remote.channels_kept_open():
        hosts.each(logs.last_lines, {"a": ["nothing"]})
        loaded = hosts.each(eval, {"a": ["list(__import__('sys').modules)"]})["a"]
        assert logs.__name__ in loaded and marks.__name__ not in loaded
        assert hosts.each(__import__, {"a": ["pbsreset.errors"]}) == {}
    assert "No module named 'pbsreset.errors'" in hosts.uninspected["a"]
