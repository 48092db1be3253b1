"""Runs the command against a toy scheduler, and against plugins that a test writes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from pbsreset.testing.contract.lab import Outcome


class Playground:
    """A toy scheduler with three jobs, and a folder on PYTHONPATH to install plugins in."""

    def __init__(self, folder):
        self.home, self.site = folder / "home", folder / "site"
        self.home.mkdir(), self.site.mkdir()
        for name in ("1.job", "2.job", "3.job", "scheduling"):
            (self.home / name).write_text("on")
        shutil.copy(Path(__file__).with_name("toy.py"), self.site)
        self.install("toy", schedulers={"toy": "toy:Toy"})
        self.environment = {"PYTHONPATH": str(self.site), "TOY_HOME": str(self.home)}

    def install(self, name, source=None, **groups):
        info = self.site / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        lines = []
        for group, entries in groups.items():
            lines += [f"[pbsreset.{group}]", *(f"{key} = {to}" for key, to in entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines) + "\n")
        if source is not None:
            (self.site / f"{name}.py").write_text(source)

    def spawn(self, *arguments, scheduler="toy", redirect="", environment=None, **streams):
        words = [*arguments, *(["--scheduler", scheduler] if scheduler else [])]
        return subprocess.Popen(
            ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, "-m", "pbsreset", *words],
            env={**os.environ, **self.environment, **(environment or {})},
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams,
        )

    def run(self, *arguments, **options):
        with self.spawn(*arguments, **options) as process:
            out, err = process.communicate(timeout=60)
        assert "Traceback" not in (err or "")
        return Outcome(process.returncode, out, err)

    def state(self):
        """The number of jobs, and whether scheduling is on."""
        return len(list(self.home.glob("*.job"))), (self.home / "scheduling").read_text()
