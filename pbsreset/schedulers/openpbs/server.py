"""Questions and orders for the server. Values travel as data, so nothing needs quoting."""

from collections.abc import Iterable, Mapping, Sequence

from pbsreset.schedulers.openpbs.connection import Connection, Rejected

Objects = dict[str, dict[str, str]]
Change = tuple[str, str, str]
"""An attribute, then =, += or -=, then a value."""

# An exiting job accepts this word only on its own, so its history has to go in a second request.
FORCE = "force"

_NO_NODES = 15064
_HOOK_KINDS = ("hook", "pbshook")


def node_states(node: dict[str, str]) -> set[str]:
    return {state.strip("<>").lower() for state in node.get("state", "").split(",")}


class Server(Connection):
    def status(
        self, kind: str, name: str = "", attributes: Sequence[str] = (), extend: str = ""
    ) -> Objects:
        """Kinds: server, sched, queue, node, resource, hook, pbshook, reservation and job."""
        extend = kind if kind in _HOOK_KINDS else extend
        try:
            found: Objects = self.request(
                f"list {kind} {name}".strip(), "status", kind, name, list(attributes), extend
            )
        except Rejected as rejection:
            if rejection.code != _NO_NODES:
                raise
            return {}
        return found

    def attributes(self, *names: str) -> dict[str, str]:
        """The server's own."""
        return next(iter(self.status("server", attributes=names).values()), {})

    def keeps_history(self) -> bool:
        return self.attributes("job_history_enable").get("job_history_enable") == "True"

    def manage(self, command: str, kind: str, name: str, changes: Iterable[Change] = ()) -> None:
        """Commands: create, delete, set, unset, import and export."""
        changes = list(changes)
        purpose = " ".join(filter(None, [command, kind, name, *(key for key, _, _ in changes[:3])]))
        self.request(
            purpose, "manage", command, kind, name, changes, kind if kind in _HOOK_KINDS else ""
        )

    def assign(self, section: str, values: Mapping[str, str | None]) -> None:
        """Set, or for None unset. A section is 'server', or a kind and a name: 'hook tick'."""
        kind, _, name = section.partition(" ")
        for key, value in values.items():
            self.manage("unset" if value is None else "set", kind, name, [(key, "=", value or "")])
