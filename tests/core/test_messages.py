"""Messages name the right cause, and times count the right thing."""

import os
import signal
import time

import pytest

import pbsreset
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import processes
from pbsreset.transport.deadline import Deadline
from pbsreset.transport.hosts import Hosts


@pytest.mark.parametrize(
    ("prefix", "advice"),
    [
        ("none", "add --server-only"),
        ("sh -c 'exec sleep 9'", "only slowness, raise --timeout"),
        ("false", "check --remote-command"),
    ],
)
def test_ssh_is_blamed_only_if_it_failed(prefix, advice, monkeypatch):
    monkeypatch.setattr("pbsreset.transport.remote._LEAST_SECONDS", 0.1)
    hosts = Hosts(Deadline(0.2 if "sleep" in prefix else 60), prefix)
    hosts.include(["a"])
    hosts.everywhere(processes.sessions)
    assert advice in hosts.remedy() and "ssh" not in hosts.remedy()


@pytest.mark.standin
def test_status_leads_with_the_fault_and_what_a_reset_would_do(lab):
    pid = lab.daemon_pids()["pbs_sched"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), "the scheduler to die")
    verdict, fault, *rest = lab.pbsreset("status").out.splitlines()
    assert (verdict, fault) == ("not healthy:", "  pbs_sched: not running")
    (remedy,) = [line for line in rest if line.startswith("`pbsreset` would")]
    assert remedy.endswith("; ".join(lab.reset()["steps"]))


@pytest.mark.standin
def test_saving_says_when_it_replaced_a_baseline(lab, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    assert lab.pbsreset("baseline", "save", "site").out == "saved baseline site\n"
    assert "replaced an earlier one" in lab.pbsreset("baseline", "save", "site").out
    assert "did you mean site?" in lab.pbsreset("--baseline", "stie").err


@pytest.mark.standin
def test_the_reported_time_leaves_out_the_question(lab):
    def think(consequences):
        thinking.append(time.monotonic())
        time.sleep(0.3)
        thinking.append(time.monotonic())
        return True

    lab.submit(state="held")
    thinking, reset, began = [], pbsreset.reset, time.monotonic()
    report = reset(confirm=think, scheduler="openpbs")
    assert report.seconds <= time.monotonic() - began - (thinking[1] - thinking[0])
