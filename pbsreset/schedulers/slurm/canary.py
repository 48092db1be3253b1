"""Slurm's canary job, and the search for a partition and an account that take it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from pbsreset.plugin import SchedulerError
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.inventory import exit_status
from pbsreset.toolkit.canary import CanaryJob
from pbsreset.toolkit.machine import ordinary_user
from pbsreset.toolkit.onhost.hostlists import expand

_OPTIONS = ["--parsable", "--output=/dev/null", "--chdir=/", "--time=1", "--no-requeue"]


class SlurmCanary(CanaryJob):
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster, self._reason = cluster, ""
        # A slurmd that is not root's can only run its own user's jobs.
        user = cluster.here.user or (ordinary_user() if os.geteuid() else None)
        self._associations = self._read_associations(user)
        super().__init__(cluster.context, user or ordinary_user(preferred=self._associations))
        self._partitions = self._working_partitions()

    def _read_associations(self, user: str | None) -> dict[str, list[tuple[str, str]]]:
        """The account and the QOS of each association, by user. Empty without slurmdbd."""
        conf, found = self._cluster.conf, dict[str, list[tuple[str, str]]]()
        wanted = [f"cluster={conf['ClusterName']}", *([f"user={user}"] if user else [])]
        if self._cluster.has_database:
            with suppress(SchedulerError):
                listed = self._cluster.commands.run(
                    "sacctmgr", "-nP", "show", "association", *wanted, "format=User,Account,QOS"
                )
                for row in (line.split("|") for line in listed.splitlines()):
                    if len(row) == 3:
                        found.setdefault(row[0], []).append((row[1], row[2]))
        return found

    def _working_partitions(self) -> list[str]:
        """Those that are up and have a node in use: the default, then those with an idle node."""
        nodes, ranks = self._cluster.nodes(), {}
        for name, partition in runtime.partitions(self._cluster).items():
            names = set(expand(partition.get("Nodes", ""))) - {"(null)"}
            # slurmctld may not list a cloud node that is powered down.
            members = [nodes.get(one, {"State": "POWERED_DOWN"}) for one in names]
            in_use = [node for node in members if runtime.use_of(node) == runtime.UP]
            if partition["State"] == runtime.UP and in_use:
                has_idle = any(node["State"] == "IDLE" for node in in_use)
                ranks[name] = partition.get("Default") != "YES", not has_idle
        return sorted(ranks, key=ranks.__getitem__)

    def obstacle(self) -> str | None:
        if self._partitions:
            return None
        states = [one["State"] for one in runtime.partitions(self._cluster).values()]
        return "every node is drained or down" if runtime.UP in states else "no partition is up"

    def _choices(self) -> Iterator[list[str]]:
        """The caller's own choice for sbatch, the user's defaults, and then each association."""
        named = {key: os.environ.get(f"SBATCH_{key}") for key in ("PARTITION", "ACCOUNT", "QOS")}
        if any(named.values()):
            yield [f"--{key.lower()}={value}" for key, value in named.items() if value]
        own = self._associations.get(self.user, [])
        charges = [[], *([f"--account={account}"] for account, _ in own)]
        charges += [
            [f"--account={account}", f"--qos={qos}"]
            for account, allowed in own
            for qos in filter(None, allowed.split(","))
        ]
        for charge in dict.fromkeys(map(tuple, charges)):
            yield from ([f"--partition={name}", *charge] for name in self._partitions)

    def submit(self) -> None:
        commands = self._cluster.commands
        sbatch = [commands.path("sbatch"), *_OPTIONS, f"--job-name={self.name}"]
        # Unless EnforcePartLimits is set, Slurm accepts a job that its partition will never run.
        self.submit_with_any(self._choices(), sbatch, commands.environment, trial="--test-only")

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
