"""Healthy means that a job can run, and the canary finds a queue that takes it."""

import pytest

PBS_FAMILY = pytest.mark.real("openpbs", "torque")


def assert_no_job_can_run(lab):
    status = lab.pbsreset("status", "--json")
    assert status.code == 1 and [one["kind"] for one in status.json["problems"]] == ["no-node"]


@PBS_FAMILY
def test_a_server_with_no_node_is_unhealthy_until_a_baseline_brings_one_back(lab):
    lab.reset("baseline", "save", "with-node")
    lab.undo.callback(lab.pbsreset, "baseline", "delete", "with-node")
    lab.submit(state="held")
    lab.qmgr(f"delete node {lab.node}")
    try:
        assert_no_job_can_run(lab)
        outcome = lab.pbsreset()
        assert outcome.code == 1 and "no job can run" in outcome.err
        lab.assert_empty()
    finally:
        lab.reset("--baseline", "with-node")

    lab.assert_runs_a_job()


@pytest.mark.long
@pytest.mark.real("htcondor")
def test_a_pool_with_no_slot_is_unhealthy(lab):
    config = lab.pool.config.read_text()
    lab.undo.callback(lab.pool.stop)
    lab.undo.callback(lab.pool.config.write_text, config)
    lab.pool.stop()
    lab.pool.config.write_text(f"{config}\nDAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD\n")

    outcome = lab.pbsreset("--timeout", "60")

    assert outcome.code == 1 and "no job can run" in outcome.err
    assert_no_job_can_run(lab)


@PBS_FAMILY
def test_the_canary_finds_a_queue_that_takes_it(lab):
    default = {"openpbs": "workq", "torque": "batch"}[lab.scheduler]
    working = "queue_type=Execution,enabled=True,started=True"
    lab.qmgr(f"set queue {default} started=False", f"set queue {default} started=True")
    lab.qmgr(f"create queue closed {working}", "delete queue closed")
    lab.qmgr("set queue closed acl_user_enable=True,acl_users=nobody")

    outcome = lab.pbsreset("wait", "--canary")
    assert outcome.code == 1 and "with -q closed: qsub: " in outcome.err

    lab.qmgr(f"create queue open {working}", "delete queue open")
    lab.reset("wait", "--canary")
    lab.assert_empty()
