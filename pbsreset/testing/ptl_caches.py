"""What PTL's objects remember of the installation, so that it can be put back with the rest."""

from copy import copy, deepcopy
from typing import Any

_CATALOGUES = ("queues", "nodes", "hooks", "pbshooks", "resources")
_FIELDS = (
    "attributes",
    "pbs_conf",
    # The server's.
    "default_queue",
    "_Wrappers__special_attr",
    # A MoM's.
    "config",
    # A scheduler's.
    "sched_config",
    "_sched_config_comments",
    "_config_order",
    "sched_config_file",
    "resource_group",
    "resource_group_file",
    "fairshare_tree",
    "holidays_obj",
    "holidays_file",
    "dedicated_time",
    "dedicated_time_as_str",
    "dedicated_time_file",
)


class Caches:
    """Asking PBS again would cost more than the reset: qstat alone sleeps for 200 ms.

    Each class has new objects for the daemons, so all is kept by role, and not by object.
    """

    def __init__(self, suite: Any) -> None:
        self._daemons = {role: _fields(daemon) for role, daemon in _daemons(suite).items()}
        self._catalogues = {
            kind: {name: (one, _fields(one)) for name, one in getattr(suite.server, kind).items()}
            for kind in _CATALOGUES
        }

    def put_back(self, suite: Any) -> None:
        for role, daemon in _daemons(suite).items():
            _assign(daemon, self._daemons[role])
        for kind, content in self._catalogues.items():
            catalogue = getattr(suite.server, kind)
            catalogue.clear()
            for name, (original, fields) in content.items():
                catalogue[name] = entity = copy(original)
                vars(entity).update(deepcopy(fields))
                if hasattr(entity, "server"):
                    entity.server = suite.server


def _daemons(suite: Any) -> dict[str, Any]:
    return {
        "server": suite.server,
        "scheduler": suite.server.schedulers["default"],
        **{f"mom {name}": suite.moms[name] for name in suite.moms},
        **{f"comm {name}": suite.comms[name] for name in suite.comms},
    }


def _fields(owner: Any) -> dict[str, Any]:
    return {name: deepcopy(getattr(owner, name)) for name in _FIELDS if hasattr(owner, name)}


def _assign(owner: Any, fields: dict[str, Any]) -> None:
    for name, value in deepcopy(fields).items():
        present = getattr(owner, name, None)
        if isinstance(present, dict) and isinstance(value, dict):
            _refill(present, value)
        else:
            setattr(owner, name, value)


def _refill(shared: dict[str, Any], content: dict[str, Any]) -> None:
    """In place, since several of PTL's objects hold the same dictionary."""
    shared.clear()
    shared.update(content)
