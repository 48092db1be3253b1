"""Slurm's canary job."""

from __future__ import annotations

from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.listing import exit_status
from pbsreset.toolkit.canary import PROOF, CanaryJob

_OPTIONS = ["--parsable", "--output=/dev/null", "--chdir=/", "--time=1", "--no-requeue"]


class SlurmCanary(CanaryJob):
    def __init__(self, cluster: SlurmCluster) -> None:
        # A slurmd that is not root's can only run its own user's jobs.
        super().__init__(cluster.context, cluster.here.user)
        self._cluster, self._reason = cluster, ""

    def obstacle(self) -> str | None:
        states = [one["State"] for one in runtime.partitions(self._cluster).values()]
        if runtime.UP not in states:
            return "no partition is up"
        uses = map(runtime.use_of, self._cluster.nodes().values())
        return None if runtime.UP in uses else "every node is drained or down"

    def submit(self) -> None:
        commands = self._cluster.commands
        sbatch = [commands.path("sbatch"), *_OPTIONS, f"--job-name={self.name}"]
        self.command(sbatch, f"#!/bin/sh\nexit {PROOF}\n", commands.environment)

    def _listed(self, *options: str) -> list[str]:
        form = "--Format=State:|,exit_code:|,Reason:"
        wanted = ["--all", "--local", "--noheader", f"--name={self.name}", form, *options]
        return self._cluster.ask("squeue", *wanted).strip().split("|", 2)

    def outcome(self) -> object:
        if (active := self._listed())[0]:
            self._reason = active[2]
            return None
        state, *rest = self._listed("--states=all")
        return exit_status(rest[0]) if state == "FAILED" else state or "it has gone"

    def why_waiting(self) -> str:
        return self._reason

    def remove(self, waited: float) -> bool:
        self._cluster.ask("scancel", f"--name={self.name}", check=False)
        return not self._listed()[0]
