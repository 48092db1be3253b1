"""A scheduler and a strategy written from the manual alone, without the toolkit.

The scheduler's jobs are files in $TOY_HOME. A job's file holds its secret, if it has a process.
"""

import os
import shutil
from pathlib import Path

from pbsreset.plugin import (
    Costs,
    EndState,
    Mark,
    ObservedSituation,
    Plan,
    Problem,
    Refused,
    SchedulerContext,
    SiteFacts,
    Step,
    StepContext,
    Unhealthy,
    Workload,
)


class KillThenDelete:
    destroys = "jobs, history and reservations; processes get no SIGTERM, but epilogues run"
    end_states = tuple(EndState)

    def plan(self, situation: ObservedSituation):
        return Plan(
            reason="as asked",
            steps=(
                Step("note each job's processes", StepContext.record_processes),
                Step("kill them", StepContext.kill_processes),
                Step("delete the jobs", lambda run: run.repeat_until_empty(run.scheduler.cancel)),
            ),
        )


class Complete:
    """The protocol, and every capability."""

    def __init__(self, session: SchedulerContext):
        self.session = session
        self.home = Path(os.environ["TOY_HOME"])
        self.site = SiteFacts(
            version="1",
            server="toyserver",
            home=self.home,
            second_home=None,
            server_is_here=True,
            privileged=True,
            job_variable="TOY_JOB",
            failover=False,
            fingerprint="1",
            costs=Costs(
                cancel_running=0.1,
                cancel_queued=0.1,
                force_running=0.01,
                force_queued=0.01,
                restore=1.0,
                rebuild=2.0,
            ),
        )

    @staticmethod
    def detect():
        return "TOY_HOME" in os.environ

    def other_hosts(self):
        return []

    def look(self):
        return Workload(jobs=len(list(self.home.glob("*.job"))))

    def job_marks(self):
        marks = [
            Mark(job.stem, "", [f"TOY_JOB={job.read_text()}"], [], [])
            for job in self.home.glob("*.job")
        ]
        return {self.session.hosts.here: marks}

    def health(self):
        return [Problem("daemon", "not running")] if (self.home / "stopped").exists() else []

    def pause(self):
        self.session.remember({"toy": {"scheduling": (self.home / "scheduling").read_text()}})
        (self.home / "scheduling").write_text("off")

    def resume(self, earlier):
        (self.home / "scheduling").write_text(earlier["toy"]["scheduling"])

    def cancel(self):
        self.session.progress("deleting")
        self.session.command("rm", "-f", "--", *self.home.glob("*.job"))

    def close(self):
        pass

    def force_cancel(self, kill):
        kill()
        self.cancel()

    def repair(self):
        was_stopped = bool(self.health())
        self.start()
        return ["started the daemon"] if was_stopped else []

    def run_canary(self):
        if (self.home / "scheduling").read_text() != "on":
            raise Unhealthy("scheduling is off")

    def check_rebuild(self, kept):
        if not (self.home / "scheduling").exists():
            raise Refused("no toy's home")

    def describe(self):
        return str(self.configuration())

    def stop(self):
        self.session.keep_fact("default", "on")
        (self.home / "stopped").touch()

    def log_files(self):
        return {self.session.hosts.here: {str(log): log.name for log in self.home.glob("*.log")}}

    def rebuild(self):
        shutil.rmtree(self.home)
        self.home.mkdir()
        (self.home / "scheduling").write_text(self.session.fact("default"))

    def start(self):
        (self.home / "stopped").unlink(missing_ok=True)
        for _ in self.session.deadline.poll("the daemon"):
            if not self.health():
                return

    def configuration(self):
        return {"toy": {"scheduling": (self.home / "scheduling").read_text()}}

    def drift(self, wanted):
        return [] if self.configuration() == wanted else ["scheduling differs"]

    def configure(self, wanted):
        (self.home / "scheduling").write_text(wanted["toy"]["scheduling"])

    def save_copy(self, file):
        file.write_text((self.home / "scheduling").read_text())
        return True

    def restore_copy(self, file, wanted):
        self.rebuild()
        (self.home / "scheduling").write_text(file.read_text())
