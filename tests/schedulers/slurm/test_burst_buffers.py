"""A job goes together with its burst buffer, in whatever stage that is."""

import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = [pytest.mark.real("slurm"), pytest.mark.long]
_SCRIPT = """
local steps = {"job_process", "pools", "setup", "data_in", "real_size", "paths", "pre_run",
               "post_run", "get_status", "test_data_in", "test_data_out"}
for _, step in ipairs(steps) do _G["slurm_bb_" .. step] = function() return slurm.SUCCESS end end
function slurm_bb_data_out() return slurm.ERROR, "made to fail" end
function slurm_bb_job_teardown(job)
    os.execute("/bin/sleep 1")
    io.open("FOLDER/torn-down-" .. job, "w"):close()
    return slurm.SUCCESS
end
"""


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill", "purge", "wipe"])
def test_running_jobs_and_failed_stage_outs_go_and_are_torn_down(lab, strategy):
    lab.write("burst_buffer.lua", _SCRIPT.replace("FOLDER", str(lab.home)))
    lab.write("burst_buffer.conf", "Directive=BB\n")
    lab.configure("BurstBufferType=burst_buffer/lua\nSchedulerParameters=sched_interval=1")
    sbatch = "sbatch", "--parsable", "--output=/dev/null", "--chdir=/"
    jobs = [
        lab.slurm(*sbatch, user=lab.user, stdin=f"#!/bin/sh\n#BB any\n{command}\n").strip()
        for command in ("true", f"exec {lab.sleep}")
    ]
    wait_until(lambda: "made to fail" in lab.slurm("squeue", "-ho", "%r"), "the stage-out to fail")
    wait_until(lab.processes, "the other job to run")

    lab.reset("--strategy", strategy)

    assert [job for job in jobs if (lab.home / f"torn-down-{job}").exists()] == jobs
    assert "JobID=" not in lab.slurm("scontrol", "show", "burstbuffer")
    lab.assert_empty()
