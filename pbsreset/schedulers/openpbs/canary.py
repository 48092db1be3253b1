"""Runs one real job as an ordinary user."""

import os
import pwd

from pbsreset.errors import TimedOut
from pbsreset.plugin import Session, Unhealthy
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.server import FORCE, Objects, Server
from pbsreset.system.machine import ordinary_user

_SECONDS = 60.0
_GRACE_SECONDS = 5.0
# qsub passes on the job's exit status, and none of its own failures gives this one.
_PROOF = 42


def run(session: Session, server: Server) -> None:
    settings, user = conf.load(), ordinary_user()
    name = f"pbsreset-canary-{os.getpid()}"
    if server.attributes("scheduling").get("scheduling") != "True":
        raise Unhealthy("the canary job cannot run, because scheduling is off")

    def mine() -> Objects:
        extend = "x" if server.keeps_history() else ""
        listed = server.status("job", "", ["Job_Name", "comment"], extend)
        return {job: about for job, about in listed.items() if about.get("Job_Name") == name}

    # With -f, qsub leaves no background process behind.
    options = ["-f", "-N", name, "-W", "block=true"]
    options += ["-m", "n", "-o", "/dev/null", "-e", "/dev/null"]
    try:
        with session.deadline.limited(min(_SECONDS, session.deadline.remaining() * 0.8)):
            result = session.command(
                f"{settings.exec_dir}/bin/qsub",
                *options,
                stdin=f"exit {_PROOF}\n",
                user=user,
                environment={**settings.client_environment(), "HOME": pwd.getpwnam(user).pw_dir},
                check=False,
            )
        if result.code != _PROOF:
            said = result.err.strip() or f"exit status {result.code}"
            raise Unhealthy(f"the canary job of user {user} failed: {said}")
    except TimedOut:
        with session.deadline.tidying():
            comments = [about.get("comment", "no comment") for about in mine().values()]
        raise Unhealthy(f"the canary job of user {user} did not finish: {comments}") from None
    finally:
        with session.deadline.tidying():
            for waited in session.deadline.poll("the canary job to go"):
                if not (left := list(mine())):
                    break
                for extend in [FORCE, "deletehist"] if waited > _GRACE_SECONDS else ["deletehist"]:
                    server.request("delete the canary job", "delete_each", "job", left, extend)
