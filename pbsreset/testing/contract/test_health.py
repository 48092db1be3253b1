"""status, wait and the canary, on a healthy scheduler."""

import pytest

from pbsreset.testing.contract.witness import everything


def test_status_and_wait_tell_what_is_there_and_leave_it(lab):
    lab.start(count=2)
    lab.submit(state="held")
    before = everything(lab)

    for command in ("status", "wait"):
        found = lab.reset(command)
        assert (found["workload"]["jobs"], found["workload"]["running"]) == (3, 2)
        assert found["job_processes"] >= 2 and found["problems"] == []
    text = lab.pbsreset("status")

    assert text.code == 0 and "3 jobs (2 running)" in text.out and "\nhealthy" in text.out
    assert everything(lab) == before


@pytest.mark.needs("canary")
def test_the_canary_leaves_nothing_and_takes_nothing(lab):
    lab.submit(state="held")
    before, files = everything(lab), set(lab.scratch.iterdir())

    lab.reset("wait", "--canary")
    assert everything(lab) == before

    lab.reset("--canary")
    lab.assert_empty()
    assert set(lab.scratch.iterdir()) == files
