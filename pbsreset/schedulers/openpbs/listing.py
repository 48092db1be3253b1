"""What a test run shows of OpenPBS: each job and reservation, and the log lines that matter."""

from pbsreset.plugin import Job
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.pbs_family.server import STATE_WORDS

LOG_NOISE = (
    r";Type \d+ request received|;Scheduler sent command|;(Starting|Leaving) Scheduling Cycle"
    r"|;set_all_state;|request received$|;successfully sent hook file"
)
_ATTRIBUTES = ["Job_Owner", "euser", "job_state", "Job_Name", "comment", "Exit_status"]
_ATTRIBUTES += ["Variable_List"]
# A running job that has been deleted keeps its state until it exits. Only its comment tells.
_DELETED = " and terminated by "


def list_jobs(cluster: PbsCluster) -> list[Job]:
    request, server = cluster.context.request, cluster.server

    def covers(name: str, owner: str) -> bool:
        return request.user in (None, owner.partition("@")[0]) and not request.spares(name)

    jobs = [
        Job(
            name,
            STATE_WORDS.get(job["job_state"], job["job_state"]),
            job.get("Job_Name", ""),
            job.get("comment", ""),
            job.get("Exit_status", ""),
            ending=job["job_state"] == "E" or _DELETED in job.get("comment", ""),
            finished=job["job_state"] in "FMX",
            tagged_with=job.get("Variable_List", ""),
        )
        for name, job in server.status("job", "", _ATTRIBUTES, server.with_history()).items()
        if covers(name, job.get("euser") or job.get("Job_Owner", ""))
    ]
    reservations = server.status(
        "reservation", "", ["Reserve_Owner", "Reserve_Name", "Variable_List"]
    )
    return jobs + [
        Job(
            name,
            "",
            about.get("Reserve_Name", ""),
            is_reservation=True,
            tagged_with=about.get("Variable_List", ""),
        )
        for name, about in reservations.items()
        if covers(name, about.get("Reserve_Owner", ""))
    ]
