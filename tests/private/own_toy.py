"""A toy scheduler that can be private. Its daemon leaves its parent, its session and its name."""

import os
import subprocess
import time
from pathlib import Path

from toy import Toy

from pbsreset.plugin import ResetFailed


class Setup:
    needs_root = has_standard_places = False
    variables = ("TOY_HOME", "TOY_SERVER", "TOY_JOB_")
    commands = ("toystat",)

    def standard_files(self, place):
        return {}

    def environment(self, place):
        # With TOY_ASTRAY it plays a plugin that finds the machine's scheduler by mistake.
        return {"TOY_HOME": os.environ.get("TOY_ASTRAY") or str(place.folder / "home")}

    def start(self, place):
        (place.folder / "home").mkdir()
        (place.folder / "home/scheduling").write_text("on")
        (place.folder / "facts").write_text(f"{place.cpus} {place.ports[0]}")
        daemon = f"setsid env -i {os.environ['TOY_DAEMON']} 600 <&- >&- 2>&- &"
        # With TOY_TRACEABLE it keeps its environment, by which a later run can find it.
        subprocess.run(
            daemon.replace("env -i", os.environ.get("TOY_TRACEABLE", "env -i")), shell=True
        )
        # Sleep in slices: Python heeds a signal that comes just before a sleep only after it.
        end = time.monotonic() + float(os.environ.get("TOY_START_SECONDS", 0))
        while time.monotonic() < end:
            time.sleep(0.02)
        if "TOY_FAILS" in os.environ:
            raise ResetFailed("the toy is broken")

    def clean_up(self, place):
        if "TOY_STAYS" in os.environ:
            raise ResetFailed("the toy is stuck")
        Path(os.environ["TOY_DAEMON"]).with_name("cleaned").touch()


class OwnToy(Toy):
    @staticmethod
    def private(context):
        return Setup()
