"""Runs Slurm's commands on one cluster, whatever the caller's environment asks of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.toolkit import machine

VARIABLES = ("SLURM", "SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SBATCH_", "SRUN_", "SALLOC_")
"""Prefixes of those that narrow what a command sees, or send it to another cluster."""

_versions: dict[tuple[Path, float], str] = {}


def find_prefix(landmark: str = "bin/scontrol") -> Path:
    return machine.prefix_of("Slurm", landmark, [], ["/usr", "/usr/local", "/opt/slurm"])


class Commands:
    def __init__(self, context: SchedulerContext, conf: Conf) -> None:
        self._context, self._conf = context, conf
        self.prefix = find_prefix()
        dropped = dict.fromkeys(name for name in os.environ if name.startswith(VARIABLES))
        self.environment: dict[str, str | None] = {**dropped, "SLURM_CONF": conf.path}

    def path(self, name: str) -> str:
        return str(self.prefix / "bin" / name)

    def require_files(self) -> None:
        """Each of Slurm's programs would wait a minute for a file that has gone."""
        if missing := self._conf.missing():
            raise SchedulerError(f"{missing}; put it back, or return to a baseline")

    def run(self, name: str, *words: str, check: bool = True) -> str:
        self.require_files()
        # Have squeue give times as seconds since 1970, which no time zone shifts.
        environment = self.environment | ({"SLURM_TIME_FORMAT": "%s"} if name == "squeue" else {})
        return self._context.query(
            self.path(name), *words, environment=environment, check=check
        ).out

    def version(self) -> str:
        # Ask a daemon's program if there is one, since the others first read slurm.conf.
        program = self.prefix / "sbin/slurmctld"
        return version_of(
            program if program.exists() else Path(self.path("sinfo")),
            self._context,
            self.environment,
        )


def version_of(
    program: Path, context: SchedulerContext, environment: Mapping[str, str | None] | None = None
) -> str:
    key = program, program.stat().st_mtime
    if key not in _versions:
        said = context.query(program, "-V", environment=environment, check=False)
        if not (found := re.search(r"\d+\.\d+\.\S+", said.out)):
            raise Refused(f"{program} does not run: {said.err.strip()}")
        _versions[key] = found[0]
    return _versions[key]
