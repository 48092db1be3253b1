"""What PTL's objects remember of the installation, so that it can be put back with the rest."""

from copy import deepcopy
from typing import Any

_CATALOGUES = ("queues", "nodes", "hooks", "pbshooks", "resources", "schedulers")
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
    """Asking PBS again would cost more than the reset: qstat alone sleeps for 200 ms."""

    def __init__(self, suite: Any) -> None:
        server = suite.server
        self._catalogues = [
            (getattr(server, name), dict(getattr(server, name))) for name in _CATALOGUES
        ]
        owners = [server, *suite.moms.values(), *suite.comms.values()]
        owners += [owner for _, content in self._catalogues for owner in content.values()]
        self._fields = [
            (owner, name, deepcopy(getattr(owner, name)))
            for owner in owners
            for name in _FIELDS
            if hasattr(owner, name)
        ]

    def put_back(self) -> None:
        for catalogue, content in self._catalogues:
            _refill(catalogue, content)
        for owner, name, value in self._fields:
            present = getattr(owner, name, None)
            if isinstance(present, dict) and isinstance(value, dict):
                _refill(present, deepcopy(value))
            else:
                setattr(owner, name, deepcopy(value))


def _refill(shared: dict[str, Any], content: dict[str, Any]) -> None:
    """In place, since several of PTL's objects hold the same dictionary."""
    shared.clear()
    shared.update(content)
