"""What the plugin reads and removes, with no Torque installed."""

import os
import random
import subprocess
import sys
from xml.sax.saxutils import escape

import pytest

from pbsreset.schedulers.torque import detect
from pbsreset.schedulers.torque.daemons import parse_nodes, parse_server_name
from pbsreset.schedulers.torque.jobs import newest_first
from pbsreset.schedulers.torque.onhost.jobs import parse_job_file
from pbsreset.schedulers.torque.onhost.layout import TorqueLayout, reinstall
from pbsreset.toolkit.onhost.home import log_files, site_files

_JOB_FILE = """<?xml version="1.0"?>
<job>
  <start_time>1700000000</start_time>
  <jobid>7[2].head</jobid>
  <attributes>
    <Job_Name flags="1">{text}</Job_Name>
    <Job_Owner flags="1">alice@head</Job_Owner>
    <session_id flags="9">2853</session_id>
    <cookie flags="1">C5AF963683A61ACCD10F772932271AC9</cookie>
    <Resource_List>
      <session_id flags="1">1234</session_id>
    </Resource_List>
    <Variable_List flags="1">{text}</Variable_List>
  </attributes>
</job>
"""


def test_no_text_of_a_job_changes_the_evidence():
    pieces = ["\n", "\r", "  ", "    ", "\x01", "\udcff", "&", "</Job_Name>", "<jobid>9</jobid>"]
    pieces += ['<session_id flags="9">77</session_id>', '<cookie flags="1">AA</cookie>']
    chance = random.Random(6)
    for _ in range(300):
        text = escape("".join(chance.choices(pieces, k=12)))
        assert parse_job_file(os.fsencode(_JOB_FILE.format(text=text)))[:5] == (
            "7[2].head",
            "alice",
            ["PBS_JOBCOOKIE=C5AF963683A61ACCD10F772932271AC9"],
            [(2853, 1700000001)],
            (),
        )


def test_a_half_written_job_file_gives_no_wrong_evidence():
    content = _JOB_FILE.format(text="x").encode()
    whole = parse_job_file(content)
    for mark in filter(None, (parse_job_file(content[:size]) for size in range(len(content)))):
        assert mark.job == whole.job and mark.user in ("", whole.user)
        assert mark.sessions in ([], whole.sessions) and mark.secrets in ([], whole.secrets)


@pytest.mark.parametrize("text", ["a,b:15001", "a\r\nb:15001\r\n", "\ufeff a, b:15001\n\n"])
def test_server_name_as_people_save_it(text):
    assert parse_server_name(text) == ["a", "b:15001"]


def test_nodes_as_people_save_them():
    text = "\ufeffhead np=2\r\n## old np=4\r\n\r\n  n[08-10].lab np=1 big\r\n#gone\r\nlast:ts"
    assert parse_nodes(text) == ["head", "n08.lab", "n09.lab", "n10.lab", "last"]


def test_whole_arrays_and_newer_jobs_go_first():
    jobs = dict.fromkeys(["9.a", "10[1].a", "10[2].a", "11[].a", "100.a"], "Q")
    assert newest_first(jobs) == ["100.a", "11[].a", "10[].a", "9.a"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "torque"
    for folder in ("spool", "mom_priv/jobs", "server_priv/jobs/0", "server_logs"):
        (home / folder).mkdir(parents=True)
    (home / "server_name").write_text("localhost\n")
    (home / "pbs_environment").write_text("PATH=/bin\n")
    monkeypatch.setenv("PBS_SERVER_HOME", str(home))
    return home


def contents(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_clearing_keeps_the_folders_and_the_way_to_the_server(home, tmp_path):
    fresh = contents(home)
    for folder in ("7[2].head", "not-a-job"):
        (tmp_path / "tmp" / folder).mkdir(parents=True)
    config = f"$pbsserver head # ours\r\n$tmpdir {tmp_path}/tmp\r\n#$pbsserver old\r\n"
    (home / "mom_priv/config").write_text(config)
    (home / "mom_priv/jobs/7-2.head.JB").write_text(_JOB_FILE.format(text="x"))
    for name in ("spool/7-2.head.OU", "server_priv/jobs/0/0.JB", "mom_priv/epilogue", "torque.cfg"):
        (home / name).touch()
    (home / "spool/link").symlink_to(tmp_path / "tmp")

    for _ in range(2):
        reinstall(TorqueLayout(str(home), str(tmp_path), []))
        assert contents(home) == fresh | {"mom_priv/config", "spool/link"}
        assert (home / "mom_priv/config").read_text() == "$pbsserver head\n"
    assert contents(tmp_path / "tmp") == {"not-a-job"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda home: (home / "pbs_environment").unlink(), "not recognisably"),
        (lambda home: (home / "pbs_version").touch(), "OpenPBS"),
        (lambda home: (home / "aux").symlink_to(home.parent), "is a link"),
        (lambda home: (home / "server_logs/20240101").touch(), "still holds logs"),
    ],
)
def test_a_doubtful_home_is_not_cleared(home, spoil, cause):
    (home / "spool/precious").touch()
    spoil(home)
    before = contents(home)

    with pytest.raises(OSError, match=cause):
        reinstall(TorqueLayout(str(home), str(home.parent), []))

    assert contents(home) == before


def make_files(home, names):
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()


def test_only_torques_own_names_are_taken_for_logs_cores_and_state(home):
    sites = """mom_priv/setup_logging.sh mom_priv/prologue.login mom_priv/cores.sh mom_priv/core.sh
        mom_priv/core/tool mom_priv/accounts mom_priv/20240101-fix.sh mom_priv/site.lock
        server_priv/node_check.sh server_priv/nodes.all server_priv/acl_sync.sh"""
    logs = """core mom_priv/core.12 server_priv/core.pbs_server.7 mom_priv/logs/20240101.head
        sched_priv/sched_out sched_priv/accounting/20240101
        mom_priv/core.leaving-for-20240101T01"""
    state = """mom_priv/mom.lock mom_priv/jobs/1.JB server_priv/nodes server_priv/serverdb.tmp
        server_priv/node_usage/head server_priv/acl_svr/managers sched_priv/usage"""
    make_files(home, f"{sites} {logs} {state}".split())

    layout = TorqueLayout(str(home), str(home.parent), [])

    assert sorted(site_files(layout).values()) == sorted(sites.split())
    assert sorted(log_files(layout).values()) == sorted(logs.split())


def test_a_baseline_records_only_the_scripts_that_a_setting_names(home):
    make_files(home, ["mom_priv/site/health.sh", "mom_priv/NOTES", "mom_priv/epilogue"])
    (home / "mom_priv/config").write_text(f"$node_check_script {home}/mom_priv/site/health.sh\n")

    recorded = TorqueLayout(str(home), str(home.parent), []).configuration_files()

    assert recorded[3:] == ["mom_priv/config", "mom_priv/epilogue", "mom_priv/site/health.sh"]


def test_a_file_that_a_daemon_was_told_to_log_to_is_a_log(home):
    make_files(home, ["mom_priv/diary", "mom_priv/diary.1", "mom_priv/diary.sh"])
    waiting = [sys.executable, "-c", "print(flush=True); input()", "-L", home / "mom_priv/diary"]
    layout = TorqueLayout(str(home), str(home.parent), [])

    with subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mom:
        mom.stdout.readline()
        (home / "mom_priv/mom.lock").write_text(f"{mom.pid}\n")

        assert sorted(log_files(layout).values()) == ["mom_priv/diary", "mom_priv/diary.1"]
        assert list(site_files(layout).values()) == ["mom_priv/diary.sh"]


def pbsreset(*arguments):
    words = [sys.executable, "-m", "pbsreset", *arguments]
    return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_it_is_detected_by_its_home(home):
    assert detect()
    (home / "server_name").unlink()
    assert not detect()


def test_beside_openpbs_the_user_must_choose(home, tmp_path, monkeypatch):
    (tmp_path / "pbs.conf").touch()
    monkeypatch.setenv("PBS_CONF_FILE", str(tmp_path / "pbs.conf"))
    monkeypatch.delenv("PBSRESET_SCHEDULER", raising=False)

    outcome = pbsreset("status")

    assert outcome.returncode == 3 and "torque; choose one with --scheduler" in outcome.stderr


def test_a_qstat_that_is_not_torques_is_never_run(home, tmp_path, monkeypatch):
    qstat = tmp_path / "qstat"
    qstat.write_text(f"#!/bin/sh\n: > {tmp_path}/ran # libtorque.so\n")
    qstat.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    outcome = pbsreset("--scheduler", "torque")

    assert outcome.returncode == 3 and f"{qstat} is not Torque's" in outcome.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["", "\n", "# the head node\nhead\n", "-x"])
def test_a_server_name_that_names_no_host_is_refused(home, text):
    (home / "server_name").write_text(text)

    outcome = pbsreset("--scheduler", "torque")

    assert outcome.returncode == 3 and "must hold the host name" in outcome.stderr
