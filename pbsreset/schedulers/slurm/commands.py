"""Runs Slurm's commands on one cluster, whatever the caller's environment asks of them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.toolkit import machine

VARIABLES = ("SLURM", "SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SBATCH_", "SRUN_", "SALLOC_")
"""Prefixes of those that narrow what a command sees, or send it to another cluster."""

Query = tuple[str, ...]
SCONTROL = ("scontrol", "--all", "--local")
CONFIG = (*SCONTROL, "show", "config")
NODES = (*SCONTROL, "--future", "show", "node")
PARTITIONS = (*SCONTROL, "--oneliner", "show", "partition")
RESERVATIONS = (*SCONTROL, "--oneliner", "show", "reservation")
TRIGGERS = ("strigger", "--get", "--noheader")
SETTINGS = (CONFIG, NODES, PARTITIONS)
_REUSABLE = {*SETTINGS, RESERVATIONS, TRIGGERS}
# Other programs may change the cluster too, so no answer is used for longer than this.
_FRESH_SECONDS = 0.5

_versions: dict[tuple[Path, float], str] = {}


def find_prefix(landmark: str = "bin/scontrol") -> Path:
    return machine.prefix_of("Slurm", landmark, [], ["/usr", "/usr/local", "/opt/slurm"])


class Commands:
    """The steps of a reset ask the same few questions many times, and each costs a process.

    So an answer is used again while nothing can have changed it: no job is unfinished, and since
    then the reset has run no other command, killed no process and waited for nothing.
    """

    def __init__(self, context: SchedulerContext, conf: Conf) -> None:
        self._context, self._conf = context, conf
        self.prefix = find_prefix()
        dropped = dict.fromkeys(name for name in os.environ if name.startswith(VARIABLES))
        self.environment: dict[str, str | None] = {**dropped, "SLURM_CONF": conf.path}
        self._is_idle = False
        self._answers: dict[Query, str] = {}
        self._valid_until, self._valid_for_waits = 0.0, 0

    def path(self, name: str) -> str:
        return str(self.prefix / "bin" / name)

    def require_files(self) -> None:
        """Each of Slurm's programs would wait a minute for a file that has gone."""
        if missing := self._conf.missing():
            raise SchedulerError(f"{missing}; put it back, or return to a baseline")

    def run(self, name: str, *words: str, check: bool = True) -> str:
        self.require_files()
        if (query := (name, *words)) in _REUSABLE and self._is_idle and check:
            self.ask_ahead(query)
            return self._answers[query]
        if name != "squeue":
            self._answers.clear()
        # Have jobs' times given as seconds since 1970, which no time zone shifts.
        times = {"SLURM_TIME_FORMAT": "%s"} if name in ("squeue", "sacct") else {}
        environment = self.environment | times
        return self._context.query(
            self.path(name), *words, environment=environment, check=check
        ).out

    def note_listing(self, is_idle: bool) -> None:
        """Call it after listing the jobs, with whether all of them have finished."""
        self._is_idle = is_idle
        if not is_idle:
            self._answers.clear()

    def ask_ahead(self, *queries: Query) -> None:
        """Run, side by side, those of the next queries whose answers `run` could use again."""
        now, waits = time.monotonic(), self._context.deadline.waits
        if not self._answers or now > self._valid_until or waits != self._valid_for_waits:
            self._answers.clear()
            self._valid_until, self._valid_for_waits = now + _FRESH_SECONDS, waits
        if due := [one for one in queries if self._is_idle and one not in self._answers]:
            self.require_files()
            programs = [[self.path(name), *words] for name, *words in due]
            results = self._context.query_all(programs, self.environment)
            self._answers.update(zip(due, (result.out for result in results)))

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
