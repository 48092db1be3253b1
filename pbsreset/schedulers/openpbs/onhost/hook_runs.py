"""Finds periodic hooks in mid-run, which go on even after the hook is disabled or deleted."""

import time
from typing import List

from pbsreset.onhost import processes
from pbsreset.onhost.marks import Mark
from pbsreset.schedulers.openpbs.onhost import conf, daemons
from pbsreset.schedulers.openpbs.onhost.census import Census

# The server also forks to send a mail, but such a fork does not live this long.
_SURELY_A_HOOK_SECONDS = 1.0


def _server_forks(census: Census) -> List[processes.Process]:
    server = census.main("pbs_server")
    return [fork for fork in census.members("pbs_server") if server and fork.parent == server.pid]


def lingering(census: Census) -> List[Mark]:
    forks = _server_forks(census)
    old = [
        fork for fork in forks if time.time() - processes.start_time(fork) > _SURELY_A_HOOK_SECONDS
    ]
    return [Mark("(periodic hook)", "", processes=[(fork.pid, fork.started)]) for fork in old]


def kill(hooks: List[str], seconds: float) -> None:
    """The server's runs cannot be told apart. A MoM's name their hook."""
    census = Census(conf.load())
    prefixes = [f"/hook_exechost_periodic_{hook}_" for hook in hooks]
    on_mom = [
        child
        for child in census.children("pbs_mom")
        if child.name == "pbs_python"
        and processes.owner(child.pid) == 0
        and any(prefix in word for word in processes.arguments(child.pid) for prefix in prefixes)
    ]
    daemons.kill_trees(_server_forks(census) + on_mom, seconds)
