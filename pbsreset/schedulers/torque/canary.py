"""Runs one real job as an ordinary user."""

import pwd
from contextlib import suppress

from pbsreset.errors import TimedOut
from pbsreset.onhost import logs
from pbsreset.plugin import SchedulerError, Session, Unhealthy
from pbsreset.schedulers.torque.installation import Installation
from pbsreset.schedulers.torque.onhost import jobs
from pbsreset.schedulers.torque.server import Server
from pbsreset.system.machine import ordinary_user

_SECONDS = 60.0
# None of Torque's own failures gives this exit status.
_PROOF = "42"
# With -m p, not even an abort sends mail.
_OPTIONS = ["-N", "pbsreset-canary", "-m", "p", "-o", "/dev/null", "-e", "/dev/null"]
_WANTED = ["job_state", "exit_status", "comment"]


def run(session: Session, installation: Installation, server: Server) -> None:
    user, deadline = ordinary_user(), session.deadline
    failure = f"the canary job of user {user}"
    if server.attributes("scheduling").get("scheduling") != "True":
        raise Unhealthy(f"{failure} cannot run, because scheduling is off")
    submitted = session.command(
        installation.program("bin/qsub"),
        *_OPTIONS,
        stdin=f"exit {_PROOF}\n",
        user=user,
        environment=installation.environment | {"HOME": pwd.getpwnam(user).pw_dir},
        check=False,
    )
    if submitted.code:
        raise Unhealthy(f"{failure} was not accepted: {submitted.err.strip()}")
    job, about = submitted.out.strip(), dict[str, str]()

    try:
        with deadline.limited(min(_SECONDS, deadline.remaining() * 0.8)):
            for _ in deadline.poll("the canary job"):
                about = server.status("job", _WANTED, job).get(job, {})
                if about.get("job_state", "C") == "C":
                    break
    except TimedOut:
        raise Unhealthy(f"{failure} did not finish: {about.get('comment', 'no comment')}") from None
    finally:
        with deadline.tidying():
            server.delete([] if about.get("job_state") == "C" else [job])
            for _ in deadline.poll("the canary job to go"):
                held = session.hosts.everywhere(jobs.held, installation.home, user)
                if not any(f"{job}.JB" in names for names in held.values()):
                    break
            # An ordinary user may not be allowed to purge.
            with suppress(SchedulerError):
                server.purge([job])
    status = about.get("exit_status") or _accounted_status(installation.home, job)
    if status != _PROOF:
        raise Unhealthy(f"{failure} failed: its exit status is {status}")


def _accounted_status(home: str, job: str) -> str:
    """A server whose keep_completed is 0 forgets a job as it ends."""
    for line in logs.last_lines(f"{home}/server_priv/accounting", 100):
        if f";E;{job};" in line:
            return line.partition(" Exit_status=")[2].partition(" ")[0]
    return "unknown, since the server keeps no completed jobs"
