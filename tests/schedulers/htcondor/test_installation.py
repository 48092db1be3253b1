"""Refusals, wipes and personal pools, on the real HTCondor."""

import os
import sysconfig
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import pbsreset
from benchmark.htcondor_pool import PrivatePool
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import everything
from tests.labs.htcondor import SETTINGS, HTCondorLab

pytestmark = pytest.mark.real("htcondor")


@pytest.mark.usefixtures("guarded")
def test_what_cannot_or_may_not_be_done_is_refused_by_name(lab):
    lab.submit(state="held")
    before, variable = everything(lab), lab.pool.root / "var"
    cases = [
        (["--strategy", "purge"], {}, "htcondor does not support purges"),
        ([], {"_CONDOR_COLLECTOR_HOST": "far.invalid:9618"}, "--server far.invalid"),
        ([], {"_CONDOR_SCHEDD_HOST": "queue@far.invalid"}, "--server far.invalid"),
        (["--strategy", "wipe"], {"_CONDOR_SPOOL": str(variable)}, "not a spool"),
    ]
    for arguments, environment, words in cases:
        outcome = lab.pbsreset(*arguments, environment=environment)
        assert outcome.code == 3 and words in outcome.err, outcome
    assert everything(lab) == before


@pytest.mark.usefixtures("guarded")
def test_another_host_in_the_collector_raises_the_guard(lab):
    lab.submit(state="held")
    ad = 'MyType = "Machine"\nName = "far.invalid"\nMachine = "far.invalid"\n'
    lab.run("condor_advertise", "UPDATE_STARTD_AD", stdin=f'{ad}MyAddress = "<127.0.0.1:1>"\n')
    lab.undo.callback(lab.run, "condor_advertise", "INVALIDATE_STARTD_ADS", stdin=ad)

    outcome = lab.pbsreset()

    assert outcome.code == 3 and "other execution hosts (far.invalid)" in outcome.err
    assert len(lab.jobs()) == 1
    server = outcome.err.split()[-1]
    # This command reaches no other host: the code that is sent there runs here.
    named = ["--server", server, "--remote-command", "env FAR={host}"]
    wipe = lab.pbsreset(*named, "--strategy", "wipe")
    assert wipe.code == 3 and "far.invalid: it has a queue of its own" in wipe.err
    assert lab.reset(*named)["uninspected_hosts"] == {}
    lab.assert_empty()


@pytest.mark.parametrize("flocks", [False, True])
def test_the_job_of_another_schedd_on_this_host_lives_on(lab, flocks):
    collector = (lab.pool.folders["LOG"] / ".collector_address").read_text().split("?")[0][1:]
    settings = "DAEMON_LIST = MASTER SCHEDD\nSCHEDD_NAME = second\nMASTER_NAME = second\n"
    settings += f"COLLECTOR_HOST = {collector}\nSEC_USE_FAMILY_SESSION = false\n"
    # Its ads would linger in the shared pool's collector.
    lab.undo.callback(lab.pool.stop)
    second = lab.undo.enter_context(closing(PrivatePool(1, settings)))
    second.start()
    description = lab.scratch / "guest.sub"
    description.write_text(lab.description(lab.script(f"exec {lab.sleeper('guest')}")) + "queue\n")
    second.run("condor_submit", str(description), user=lab.user, cwd=lab.scratch)
    guest = wait_until(lambda: lab.processes("guest"), "the other schedd's job")
    lab.start()
    if flocks:
        # A schedd that flocks is not in the collector of the pool that runs its jobs.
        (schedd,) = [one for one in second.processes() if one.name() == "condor_schedd"]
        schedd.suspend()
        query = 'MyType = "Query"\nTargetType = "Scheduler"\nRequirements = regexp("^second", Name)'
        lab.run("condor_advertise", "INVALIDATE_SCHEDD_ADS", stdin=query + "\n")

    outcome = lab.pbsreset("--strategy", "fast-kill")

    assert (outcome.code, len(lab.jobs())) == ((0, 0) if flocks else (3, 1)), outcome
    assert flocks or "only one schedd" in outcome.err
    assert lab.processes("guest") == guest


def test_a_wipe_takes_only_what_is_htcondors(lab):
    folders = lab.pool.folders
    others = [folders["SPOOL"].parent / "mail", folders["LOG"] / "syslog"]
    for file in (*others, folders["LOG"] / "core.SCHEDD.7"):
        file.write_text("kept")
        lab.undo.callback(file.unlink, missing_ok=True)
    lab.assert_runs_a_job()
    lab.run("condor_submit", "-spool", "-", user=lab.user, stdin="executable = /bin/true\nqueue\n")
    history = (lab.home / "history").read_text()

    report = lab.reset("--strategy", "wipe")

    (archived,) = [path for path in Path(report["archive"]).iterdir() if path.is_dir()]
    assert (archived / "spool/history").read_text().startswith(history)
    assert (archived / "log/core.SCHEDD.7").read_text() == "kept"
    assert [file.read_text() for file in others] == ["kept"] * 2
    assert not [entry for entry in lab.home.iterdir() if entry.name.isdigit()]
    first = lab.run("condor_config_val", "SCHEDD_CLUSTER_INITIAL_VALUE").out.strip()
    assert lab.submit(state="held") == [f"{first}.0"]


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test runs on a personal pool")
@pytest.mark.long
@pytest.mark.parametrize("by_root", [False, True])
def test_a_personal_pool_is_reset_alone_and_stays_its_owners(lab, by_root):
    lab.start()
    before = everything(lab)
    # The Python that runs the tests may lie where an ordinary user cannot read it.
    shim = lab.scratch / "sitecustomize.py"
    shim.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    search = {"PYTHONPATH": f"{lab.scratch}:{Path(pbsreset.__file__).parent.parent}"}
    with (
        closing(PrivatePool(2, SETTINGS, user=lab.user)) as pool,
        closing(HTCondorLab(pool)) as personal,
    ):
        personal.other_user = lab.user
        personal.open()
        for strategy in ("fast-kill", "wipe"):
            personal.start(f"(setsid {personal.sleep} &)\ntrap '' TERM\nexec {personal.sleep}")
            words = ["/usr/bin/python3", *personal.command("--strategy", strategy)[1:]]

            personal.run(*words, user=None if by_root else lab.user, environment=search)

            personal.assert_empty()
        owners = {psutil.Process(pid).username() for pid in personal.daemon_pids().values()}
        assert owners == {lab.user}
        personal.assert_runs_a_job()
    assert everything(lab) == before
