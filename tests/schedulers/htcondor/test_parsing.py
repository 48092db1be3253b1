"""What needs no HTCondor: its formats, and the choice of files for a wipe."""

import random
import re

import pytest

from pbsreset.errors import SchedulerError
from pbsreset.schedulers.htcondor import detect, queue_log
from pbsreset.schedulers.htcondor.daemons import host_of, parse_ads
from pbsreset.schedulers.htcondor.jobs import dag_files, dag_leftovers, split_arguments
from pbsreset.schedulers.htcondor.onhost import jobs, layout
from pbsreset.schedulers.htcondor.onhost.config import Config, parse


def test_a_dump_gives_each_value_under_its_name_in_capitals():
    dump = "# From: here\nLog = /a b/c=d \nEMPTY = \nTEXT @=end\nSPOOL = /no\n@end\nX.Y = 1\n"

    assert parse(dump) == {"LOG": "/a b/c=d", "EMPTY": "", "TEXT": "SPOOL = /no", "X.Y": "1"}


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("CM.example:9618?sock=collector", "cm.example"),
        ("slot1_2@alice@node", "node"),
        ("<127.0.0.1:9618?alias=a@b>", "127.0.0.1"),
        ("[::1]:9618", "::1"),
        ("::1", "::1"),
    ],
)
def test_the_host_is_found_in_every_form_of_address(address, host):
    assert host_of(address) == host


def test_quoted_arguments_come_back_as_they_were():
    chance = random.Random(6)
    for _ in range(500):
        words = ["".join(chance.choices("a '\"\\\t-é", k=chance.randrange(6))) for _ in range(4)]
        whole = ["'" + word.replace("'", "''") + "'" for word in words]
        assert split_arguments(" ".join(whole)) == words
    assert split_arguments("-Dag my' 'big.dag  -f") == ["-Dag", "my big.dag", "-f"]


def test_the_newest_rescue_file_and_the_lock_file_are_reported(tmp_path):
    folder = tmp_path / "[a]"
    folder.mkdir()
    names = ["a_multi.rescue001", "a_multi.rescue002", "a_multi.rescue003.old", "a.rescue001", "l"]
    for name in names:
        (folder / name).touch()

    found = dag_leftovers(dag_files(str(folder), ["-Lockfile", "l", "-Dag", "a", "-dag", "b"]))

    assert [text.split()[2] for text in found] == [f"{folder}/a_multi.rescue002", f"{folder}/l"]


def test_only_the_last_ancestor_ties_a_process_to_a_job():
    chain = ["_CONDOR_ANCESTOR_1=2:9:5", "_CONDOR_ANCESTOR_2=3:9:6", "_CONDOR_ANCESTOR_3=4:9:1"]
    for seed in range(10):
        entries = random.Random(seed).sample([*chain, "X=_CONDOR_ANCESTOR_4=5:9:1"], 4)
        assert jobs.nearest_ancestor("\0".join(["", *entries, ""]).encode()) == chain[-1]
    assert jobs.nearest_ancestor(b"\0HOME=/\0") is None


def test_a_scratch_directory_counts_only_for_our_pool_and_our_schedd(tmp_path):
    for folder, schedd in [("ours/dir_1", "Here"), ("ours/dir_2", "a@here"), ("not/dir_3", "here")]:
        (tmp_path / folder).mkdir(parents=True)
        ad = f'GlobalJobId = "{schedd}#7.1#99"\nOwner = "alice"\n'
        (tmp_path / folder / ".job.ad").write_text(ad)
    scratch = jobs.Scratch([f"{tmp_path}/ours"], "here")

    found = [
        scratch.job(f"{tmp_path}/{name}") for name in ("ours/dir_1", "ours/dir_2", "not/dir_3")
    ]

    assert found == [("7.1", "alice"), None, None]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("", "a.example"),
        ("SCHEDD_NAME = A", "a.example"),
        ("SCHEDD_NAME = Second", "second@a.example"),
        ("SCHEDD_NAME = second@b", "second@b"),
        ("SCHEDD_NAME = old\nSCHEDD_DAEMON_AD_FILE = {ad}", "running@a.example"),
        ("SCHEDD_HOST = far.example\nSCHEDD_DAEMON_AD_FILE = {ad}", "far.example"),
    ],
)
def test_the_schedd_is_known_by_its_whole_name(tmp_path, settings, name):
    ad = tmp_path / "ad"
    ad.write_text('JobName = "x"\nName = "running@a.example"\n')
    places = "BIN = /bin\nSPOOL = /no/spool\nLOG = /no/log\nHOSTNAME = a\nFULL_HOSTNAME = a.example"

    assert Config(f"{places}\n{settings.format(ad=ad)}\n").schedd == name


def test_an_answer_that_is_cut_short_is_an_error_and_not_an_empty_queue():
    assert parse_ads("\n") == []
    with pytest.raises(SchedulerError):
        parse_ads('[{"ClusterId": 1},')


def test_it_is_detected_by_a_configuration_that_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", str(tmp_path / "config"))
    assert not detect()
    (tmp_path / "config").touch()
    assert detect()


def installation(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return Config(
        f"BIN = /bin\nSPOOL = {root}/spool\nLOG = {root}/log\nEXECUTE = {root}/tmp\n"
        "DAEMON_LIST = SCHEDD\nSCHEDD = /sbin/condor_schedd\n"
        f"MASTER_LOG = {root}/log/MasterLog\nHISTORY = {root}/spool/history\n"
        f"JOB_QUEUE_LOG = {root}/spool/job_queue.log\nEVENT_LOG = {root}/events\n"
        f"SCHEDD_LOG = /dev/null\nGAHP_LOG = {root}/gahp\nVALID_SPOOL_FILES = 77, *.mine\n"
    )


def test_a_wipe_touches_only_htcondors_files_in_shared_folders(tmp_path):
    logs = {"log/MasterLog", "log/MasterLog.old", "spool/history.20260101T000000"}
    logs |= {"events", "events.1"}
    state = {"spool/job_queue.log", "spool/12/0/cluster12.proc0.subproc0/a", "tmp/dir_12/out"}
    others = {"log/syslog", "log/MasterLog.notes", "gahp", "events.py"}
    others |= {"spool/77/a", "spool/a.mine"}
    config = installation(tmp_path, *logs, *state, *others)

    assert layout._objection_to_folders(config, []) is None
    layout._clear_spool(config)

    assert set(layout.log_files(config)) == {f"{tmp_path}/{name}" for name in logs}
    left = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}
    assert left == logs | others


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["spool/2024/a"], "not a spool"),
        (["spool/spool_version", "spool/mail/a"], r"\(mail\)"),
        (["spool/spool_version", "tmp/dir_a/a"], "dir_a is not HTCondor's"),
    ],
)
def test_a_folder_that_may_hold_other_things_is_refused(tmp_path, files, words):
    assert re.search(words, layout._objection_to_folders(installation(tmp_path, *files), []))


def test_added_users_get_new_numbers_ahead_of_a_torn_transaction(tmp_path):
    heading = "107 1 CreationTimestamp 5\n"
    rest = "101 0.7 Owner (empty)\n105 \n101 012.-1 Job Machine\n103 012.-1 Cm"
    log = tmp_path / "job_queue.log"
    log.write_text(heading + rest)
    log.chmod(0o640)

    queue_log.add_users(str(log), ["ann@lab", "bo@lab"])

    added = re.fullmatch(f"{heading}(.*){re.escape(rest)}", log.read_text(), re.S)[1]
    assert re.findall(r"103 (\S+) User (.*)", added) == [("0.8", '"ann@lab"'), ("0.9", '"bo@lab"')]
    assert log.stat().st_mode & 0o777 == 0o640
