"""Every built-in scheduler goes back to its old home if a cold route fails on the new one."""

import signal
import time

import pytest

import pbsreset


@pytest.mark.long
def test_a_wipe_that_fails_at_its_last_moment_leaves_the_queue_and_the_settings(lab):
    lab.require("wipe")
    lab.change_configuration()
    (held,), changed = lab.submit(state="held"), lab.configuration()
    # Slurm saves its queue only every five seconds.
    time.sleep(6 if lab.scheduler == "slurm" else 0)

    def fail(step):
        if step == "start the daemons":
            raise pbsreset.ResetFailed("they would not start")

    with pytest.raises(pbsreset.ResetFailed) as failure:
        pbsreset.reset("wipe", scheduler=lab.scheduler, progress=fail)

    assert any("went back" in line for line in failure.value.report.warnings)
    lab.reset("wait")
    assert [job.id for job in lab.jobs()] == [held] and lab.configuration() == changed
    lab.reset()
    lab.assert_runs_a_job()


@pytest.mark.thorough
@pytest.mark.parametrize("step", ["archive the logs", "undo any remaining differences"])
def test_an_interrupted_restore_leaves_the_settings_that_it_found(lab, step, monkeypatch):
    lab.require("baselines")
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.reset("baseline", "save", "site")
    lab.change_configuration()
    changed = lab.configuration()

    def interrupt(text):
        if text == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        pbsreset.reset("restore", baseline="site", scheduler=lab.scheduler, progress=interrupt)

    lab.reset()
    assert lab.configuration() == changed
