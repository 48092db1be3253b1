"""Plugins as another package would write them. The scheduler's jobs are files in $TOY_HOME."""

import os
import time
from pathlib import Path

from pbsreset.plugin import EndState, Plan, SiteFacts, Step, StepContext, Workload


class Toy:
    """The minimal protocol, and no capability."""

    def __init__(self, session):
        self.session = session
        self.home = Path(os.environ["TOY_HOME"])
        self.site = SiteFacts(
            version="1",
            server="toyserver",
            home=self.home,
            server_is_here=True,
            privileged=True,
            job_variable="TOY_JOB",
        )

    @staticmethod
    def detect():
        return "TOY_HOME" in os.environ

    def other_hosts(self):
        return []

    def look(self):
        return Workload(jobs=len(list(self.home.glob("*.job"))))

    def job_marks(self):
        return {}

    def health(self):
        return []

    def pause(self):
        self.session.remember({"toy": {"scheduling": (self.home / "scheduling").read_text()}})
        (self.home / "scheduling").write_text("off")

    def resume(self, earlier):
        (self.home / "scheduling").write_text(earlier["toy"]["scheduling"])

    def cancel(self):
        # Sleep in slices: Python heeds a signal that comes just before a sleep only after it.
        end = time.monotonic() + float(os.environ.get("TOY_SECONDS", 0))
        while time.monotonic() < end:
            time.sleep(0.02)
        for job in [] if "TOY_STUCK" in os.environ else self.home.glob("*.job"):
            job.unlink()

    def close(self):
        pass


class Gentle:
    destroys = "jobs, gently"
    end_states = (EndState.EMPTY, EndState.BASELINE)

    def plan(self, situation):
        steps = (
            Step("note", StepContext.record_processes),
            Step("ask nicely", self.ask),
            Step("insist", StepContext.kill_processes),
        )
        return Plan(reason="since it is polite", steps=steps)

    def ask(self, run):
        print("please")
        run.repeat_until_empty(run.scheduler.cancel)
