"""Every route comes back to a baseline, and to the same one."""

import pytest

from pbsreset.testing.contract.witness import files_under, whole_lines


@pytest.mark.needs("baselines")
@pytest.mark.parametrize("strategy", ["auto", "restore"])
def test_a_baseline_comes_back(lab, strategy, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    saved, bystander = lab.configuration(), lab.bystander()
    lab.reset("baseline", "save", "site")
    lab.start()
    assert lab.reset("baseline", "diff", "site")["drift"] == []
    lab.change_configuration()
    assert lab.pbsreset("baseline", "diff", "site").code == 1
    logged = whole_lines(lab.log_files())

    report = lab.reset("--strategy", strategy, "--baseline", "site")

    lab.assert_empty()
    assert lab.configuration() == saved and report["drift"] and bystander.poll() is None
    archived = files_under(report["archive"]) if report["archive"] else []
    assert logged - whole_lines([*lab.log_files(), *archived]) == set()
    lab.assert_runs_a_job()
