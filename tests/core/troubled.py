"""A scheduler with every capability, and with the trouble that $TOY_TROUBLE names."""

import os

from complete import Complete

from pbsreset.plugin import Problem, ResetFailed, SchedulerError

TROUBLE = os.environ.get("TOY_TROUBLE", "")


class Troubled(Complete):
    def health(self):
        down = [Problem("node n1", "down", passing=True)] if TROUBLE == "node down" else []
        if TROUBLE == "node down, then slow":
            down = [Problem("node n1", "down", passing=True)]
            if self.session.deadline.remaining() < 3:
                try:
                    self.session.command("sleep", "60")
                except ResetFailed as error:
                    down = [Problem("server", str(error), passing=True)]
        return [*super().health(), *down]

    def start(self):
        (self.home / "stopped").unlink(missing_ok=True)

    def pause(self):
        if TROUBLE == "hangs":
            self.session.command("sleep", "60")
        if TROUBLE == "rejects":
            self.session.remember({"hook": {"enabled": "true"}})
        super().pause()

    def resume(self, earlier):
        if "hook" in earlier:
            raise SchedulerError("it has no script")
        super().resume(earlier)

    def cancel(self):
        if TROUBLE != "stuck":
            super().cancel()

    def rebuild(self):
        super().rebuild()
        (self.home / "replaced").touch()
