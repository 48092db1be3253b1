"""Whatever a test changes in a pool is undone, by a live route and by a cold one."""

import os
import signal
from pathlib import Path

import pytest

from benchmark.htcondor_pool import PrivatePool
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import files_under
from tests.labs.htcondor import SETTINGS, HTCondorLab

pytestmark = pytest.mark.real("htcondor")
_NAMES = ("MAX_JOBS_RUNNING", "MAX_JOBS_SUBMITTED", "MAX_JOBS_PER_OWNER", "MAX_SHADOW_EXCEPTIONS")
_SETTABLE = """
LOCAL_CONFIG_DIR = $(CONFIG_ROOT)/config.d
ENABLE_RUNTIME_CONFIG = true
ENABLE_PERSISTENT_CONFIG = true
PERSISTENT_CONFIG_DIR = $(CONFIG_ROOT)/persistent
SETTABLE_ATTRS_ADMINISTRATOR = *
"""


@pytest.fixture
def lab():
    pool = PrivatePool(2, SETTINGS + _SETTABLE)
    for name in ("config.d", "persistent"):
        (pool.root / name).mkdir()
    lab = HTCondorLab(pool)
    lab.undo.callback(pool.close)
    try:
        lab.open()
        yield lab
    finally:
        lab.close()


def shown(lab):
    """What the running daemons act on, and the files."""
    files = [*lab.pool.root.glob("config.d/*"), *lab.pool.root.glob("persistent/.*")]
    return (
        lab.run("condor_config_val", "-schedd", *_NAMES).out.splitlines(),
        lab.run("condor_config_val", "-startd", "DETECTED_CPUS", "NUM_CPUS").out,
        lab.configuration(),
        {file.name: file.read_text() for file in files},
    )


@pytest.mark.parametrize("strategy", ["fast-kill", "restore"])
def test_changes_of_every_kind_are_undone_and_made_again(lab, strategy):
    plain = shown(lab)
    lab.reset("baseline", "save", "plain")
    precious = lab.scratch / "precious"
    precious.write_text("MAX_SHADOW_EXCEPTIONS = 4\n")
    (lab.pool.root / "config.d/10 test").write_text(f"include : {precious}\n")
    with lab.pool.config.open("a") as file:
        file.write("MAX_JOBS_PER_OWNER = 33\n")
    lab.run("condor_config_val", "-schedd", "-rset", "MAX_JOBS_RUNNING = 11")
    lab.run("condor_config_val", "-schedd", "-set", "MAX_JOBS_SUBMITTED = 22")
    lab.run("condor_reconfig")
    lab.change_configuration()
    wait_until(lambda: shown(lab)[0] == ["11", "22", "33", "4"], "the schedd to reconfigure")
    changed = shown(lab)
    lab.reset("baseline", "save", "changed")

    lab.reset("--strategy", strategy, "--baseline", "plain")
    assert shown(lab) == plain and precious.exists()

    lab.reset("--strategy", strategy, "--baseline", "changed")
    assert shown(lab) == changed
    lab.assert_runs_a_job()


def is_draining(lab):
    address = Path(lab.run("condor_config_val", "STARTD_ADDRESS_FILE").out.strip())
    direct = ("-direct", address.read_text().split()[0])
    return "true" in lab.run("condor_status", *direct, "-af", "Draining").out


@pytest.mark.long
def test_a_drain_and_a_disabled_user_are_undone_and_made_again(lab):
    def shown():
        users = lab.run("condor_qusers", "-af", "Owner", "Enabled").out.splitlines()
        return is_draining(lab), f"{lab.user} 0" in users

    lab.submit(state="held")
    plain = shown()
    lab.reset("baseline", "save", "plain")
    lab.run("condor_qusers", "-disable", lab.user)
    lab.run("condor_drain", lab.run("condor_status", "-af", "MyAddress").out.split()[0])
    changed = shown()
    assert (plain, changed) == ((False, False), (True, True))
    lab.reset("baseline", "save", "changed")
    lab.reset("baseline", "export", "changed", lab.scratch / "exported")
    lab.reset("baseline", "import", "imported", lab.scratch / "exported")

    assert len(lab.reset("--baseline", "plain")["drift"]) == 2
    assert shown() == plain
    lab.assert_runs_a_job()

    lab.reset("--baseline", "imported")
    assert shown() == changed

    report = lab.reset("--strategy", "restore", "--baseline", "changed")
    assert shown() == changed and lab.own(report["warnings"]) == []


@pytest.mark.long
def test_a_wipe_enables_a_user_and_the_baseline_disables_them_again(lab):
    def may_submit():
        text = f"{lab.description(lab.script(''))}hold = true\nqueue\n"
        said = lab.run("condor_submit", "-terse", "-", user=lab.user, stdin=text, check=False)
        assert not said.code or "disabled" in said.err, said
        return not said.code

    assert may_submit()
    lab.run("condor_qusers", "-disable", lab.user)
    lab.reset("baseline", "save", "barred")

    report = lab.reset("--strategy", "wipe")
    assert lab.own(report["warnings"]) == [] and may_submit()
    archived = b"".join(map(Path.read_bytes, files_under(report["archive"])))
    assert f"disabled_users = {lab.user}@".encode() in archived

    lab.reset("--strategy", "wipe")
    assert lab.pbsreset("baseline", "diff", "barred").code == 1
    lab.reset("--strategy", "qdel", "--baseline", "barred")
    assert not may_submit()

    lab.run("condor_qusers", "-enable", lab.user)
    # In 23.9.6 a refusal also fails the next submission, whoever makes it.
    may_submit()
    lab.other_user = lab.user
    lab.assert_runs_a_job()


@pytest.mark.parametrize("daemon", ["startd", "negotiator"])
def test_a_frozen_daemon_whose_settings_a_baseline_holds_is_woken(lab, daemon):
    lab.reset("baseline", "save", "plain")
    plain = lab.configuration()
    lab.change_configuration()
    os.kill(lab.daemon_pids()[daemon], signal.SIGSTOP)

    report = lab.reset("--baseline", "plain")

    assert daemon in " ".join(report["repaired"]) and lab.configuration() == plain


def test_the_defaults_never_undo_an_edit_of_the_files(lab):
    lab.reset("--no-preserve-state")
    with lab.pool.config.open("a") as file:
        file.write("MAX_JOBS_PER_OWNER = 33\n")

    assert lab.reset("--no-preserve-state")["strategy"] == "wipe"

    assert shown(lab)[0][2] == "33"


def test_an_exported_baseline_can_be_edited_and_imported(lab):
    file = lab.scratch / "pool.baseline"
    lab.reset("baseline", "save", "plain")
    lab.reset("baseline", "export", "plain", file)
    assert str(lab.pool.root) not in file.read_text()
    with file.open("a") as text:
        text.write("[submitter somebody@lab]\nfactor = 77\nfloor = 0\n")
        text.write("[submitter plain@lab]\nfactor = 1000\n")
        text.write("[runtime schedd]\nmax_jobs_submitted = 22\n")
        text.write("[file {{host}} config.d/more]\ncontent =\n | MAX_JOBS_RUNNING = 11\n")
    security = lab.pool.root / "config.d/00-security"
    security.write_text("ALLOW_CONFIG = root@*, \\\n  daemon@*\nMAX_JOBS_PER_OWNER = 33\n")

    lab.reset("baseline", "import", "edited", file)
    lab.reset("--baseline", "edited")

    assert shown(lab)[0][:2] == ["11", "22"] and lab.configuration().endswith("77.0")
    assert security.read_text() == "ALLOW_CONFIG = root@*, \\\n  daemon@*\n"


def import_with(lab, addition):
    file = lab.scratch / "pool.baseline"
    lab.reset("baseline", "save", "plain")
    lab.reset("baseline", "export", "plain", file)
    file.write_text(file.read_text() + addition)
    lab.reset("baseline", "import", "edited", file)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("line", "cause"),
    [("use ROLE : Nope", "Nope"), ("DAEMON_LIST = MASTER", "put SCHEDD back")],
)
def test_files_that_the_pool_cannot_use_are_taken_back(lab, line, cause):
    import_with(lab, f"[file {{{{host}}}} config.d/more]\ncontent = {line}\n")
    (lab.pool.root / "config.d/own").write_text("# Not in the baseline.\n")
    before = shown(lab)

    outcome = lab.pbsreset("--baseline", "edited")

    assert outcome.code == 1 and cause in outcome.err
    assert shown(lab) == before
    lab.reset("--baseline", "plain")


@pytest.mark.thorough
def test_a_setting_that_a_daemon_never_shows_is_named(lab):
    import_with(lab, "[runtime schedd]\nMAX_JOBS_RUNNING = 10000\nA = $(A)\n")

    outcome = lab.pbsreset("--baseline", "edited")

    assert outcome.code == 1 and "still differs:\n  runtime schedd" in outcome.err


@pytest.mark.thorough
def test_a_later_file_is_removed_only_if_the_baseline_names_it_as_a_local_file(lab):
    local, precious, optional = (lab.scratch / name for name in ("local", "precious", "optional"))
    with lab.pool.config.open("a") as file:
        file.write(f"REQUIRE_LOCAL_CONFIG_FILE = false\nLOCAL_CONFIG_FILE = {local}\n")
        file.write(f"include ifexist : {optional}\n")
    lab.reset("baseline", "save", "plain")
    precious.write_text("A = 1\n")
    for added in (local, lab.pool.root / "config.d/test"):
        added.write_text(f"LOCAL_CONFIG_FILE = $(LOCAL_CONFIG_FILE) {precious}\n")

    lab.reset("--baseline", "plain")
    assert precious.exists() and not local.exists()

    optional.write_text("A = 1\n")
    outcome = lab.pbsreset("--baseline", "plain", "--strategy", "qdel")
    assert outcome.code == 1 and "move it away" in outcome.err and optional.exists()
