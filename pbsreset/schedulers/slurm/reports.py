"""Has the nodes register with a restarted slurmctld, and waits until they have.

Until then a node shows no Version, OS, Arch, BootTime, SlurmdStartTime, CPULoad or FreeMem.
slurmctld asks for those only after 3 s, so the same request is sent to each slurmd from here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from pbsreset.plugin import Refused, ResetFailed, TimedOut
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster

if TYPE_CHECKING:
    from pbsreset.toolkit.worker import Worker

REPORT_SECONDS = 10.0
"""A node that has not reported by then is left to the health check."""
# A slurmd that was restarted too reports by itself within this time.
_UNASKED_SECONDS = 0.3
# slurmctld expects no report from a node with one of these flags.
_AWAY = {"POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "REBOOT_ISSUED", "EXTERNAL"}
_AWAY |= {"NOT_RESPONDING", "INVALID_REG"}

Nodes = Mapping[str, runtime.Values]


class Reports:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster = cluster
        self._library: Worker | None = None

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """For a restart of slurmctld alone. The client library loads while it stops and starts."""
        with self._cluster.library() as self._library:
            try:
                yield
            finally:
                self._library = None

    def wait(self, earlier: Nodes) -> None:
        """`earlier` is the nodes as slurmctld listed them before it was restarted."""
        deadline, asked = self._cluster.context.deadline, set[str]()

        def ask_once(nodes: Nodes) -> None:
            if new := {name: node for name, node in nodes.items() if name not in asked}:
                self._ask(new)
                asked.update(new)

        with suppress(TimedOut), deadline.limited(REPORT_SECONDS):
            if self._library:
                # Ask before the first listing, which then as a rule finds them registered.
                ask_once({name: node for name, node in earlier.items() if _is_registered(node)})
            for waited in deadline.poll("the nodes to register"):
                if not (due := _due(self._cluster.nodes(), earlier)):
                    return
                if self._library or waited > _UNASKED_SECONDS:
                    ask_once(due)

    def _ask(self, nodes: Nodes) -> None:
        usual = self._cluster.conf["SlurmdPort"] or "6818"
        places = [(one["NodeAddr"], int(one.get("Port", usual))) for one in nodes.values()]
        # A failure costs only time, since slurmctld will ask too.
        with suppress(Refused, ResetFailed), ExitStack() as exits:
            library = self._library or exits.enter_context(self._cluster.library())
            library.request("have the nodes register", "ask_to_register", places)


def _due(nodes: Nodes, earlier: Nodes) -> Nodes:
    """The unregistered ones that were registered earlier, or that jobs could now be sent to."""
    return {
        name: node
        for name, node in nodes.items()
        if not (_is_registered(node) or runtime.flags(node) & _AWAY)
        and (
            _is_registered(earlier.get(name, {}))
            or (runtime.use_of(node) == runtime.UP and not runtime.has_not_reported(node))
        )
    }


def _is_registered(node: runtime.Values) -> bool:
    has_reported = "Version" in node and node.get("SlurmdStartTime") != "None"
    return has_reported and not runtime.flags(node) & _AWAY
