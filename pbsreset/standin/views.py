"""What the server reports of its objects: their stored attributes, and the computed ones."""

from collections import Counter
from collections.abc import Collection, Iterable

from pbsreset.standin.datastore import Tables
from pbsreset.standin.jobs import Jobs
from pbsreset.standin.layout import HOME, HOST, SERVER, VERSION
from pbsreset.standin.library import NO_HISTORY, Attributes

_STATES = ("Transit", "Queued", "Held", "Waiting", "Running", "Exiting", "Begun")


def of_jobs(tables: Tables, jobs: Jobs, name: str, extend: str) -> dict[str, Attributes]:
    """The name is a job's, a queue's, or empty. With x history is shown, and with t subjobs."""
    if "x" in extend and tables.server.get("job_history_enable") != "True":
        raise OSError(NO_HISTORY, "PBS is not configured to maintain job history")
    found = {}
    for key, job in jobs.rows.items():
        whole = jobs.rows.get(job.get("array_id", ""), job)
        listed = name in ("", job["queue"], job.get("array_id")) and (whole is job or "t" in extend)
        if (listed or key == name) and (whole["job_state"] != "F" or "x" in extend):
            found[key] = {held: job[held] for held in job if not held.startswith("_")}
            if subjobs := Counter(jobs.rows[subjob]["job_state"] for subjob in jobs.subjobs(key)):
                counts = "Queued:{Q} Running:{R} Exiting:{E} Expired:{X} ".format_map(subjobs)
                found[key].update(array="True", array_state_count=counts)
    return found


def of_objects(
    tables: Tables, jobs: Jobs, kind: str, connected: Collection[str]
) -> dict[str, Attributes]:
    rows = tables["resv" if kind == "reservation" else kind]
    found = {name or SERVER: dict(row) for name, row in rows.items()}
    for name, row in found.items():
        if kind == "server":
            row["server_state"] = "Active" if row["scheduling"] == "True" else "Idle"
            row.update(_counters(jobs.rows.values()), server_host=HOST, pbs_version=VERSION)
        elif kind == "queue":
            row.update(_counters(job for job in jobs.rows.values() if job["queue"] == name))
        elif kind == "sched" and name == "default":
            row.update(sched_priv=f"{HOME}/sched_priv", sched_log=f"{HOME}/sched_logs")
            row.update(sched_host=HOST, state="idle" if "sched" in connected else "down")
        elif kind == "node":
            states = ["offline"] if "offline" in row["state"] else []
            states += [] if "mom" in connected and row["Mom"] == HOST else ["down"]
            row["state"] = ",".join(states) or "free"
            if here := [key for key, job in jobs.active.items() if job["exec_host"] == f"{name}/0"]:
                row["jobs"] = ", ".join(f"{key}/{slot}" for slot, key in enumerate(here))
    return found


def _counters(jobs: Iterable[Attributes]) -> Attributes:
    """A subjob counts only while it runs."""
    states = Counter(
        job["job_state"].replace("S", "R")
        for job in jobs
        if "array_id" not in job or job["job_state"] in "RS"
    )
    by_state = "".join(f"{state}:{states[state[0]]} " for state in _STATES)
    return {"total_jobs": str(sum(states.values())), "state_count": by_state}
