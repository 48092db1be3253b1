"""What a private OpenPBS and a private Torque share: who may use the server, and the variables."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pbsreset.plugin import Mistake, PrivatePlace
from pbsreset.toolkit import machine
from pbsreset.toolkit.onhost import private_tags

VARIABLES = (
    # They name a server.
    *("PBS_DEFAULT", "PBS_SERVER", "PBS_SERVER_HOME", "PBS_CONF_FILE", "PBS_DPREFIX"),
    # They override pbs.conf.
    *("PBS_HOME", "PBS_EXEC", "PBS_MOM_HOME", "PBS_TMPDIR", "PBS_PRIMARY", "PBS_SECONDARY"),
    *(f"PBS_START_{daemon}" for daemon in ("SERVER", "SCHED", "COMM", "MOM")),
    *(f"PBS_{name}_SERVICE_PORT" for name in ("BATCH", "MOM", "MANAGER", "SCHEDULER", "DATA")),
    *(f"PBS_{name}_HOST_NAME" for name in ("SERVER", "PUBLIC", "OUTPUT", "MAIL")),
    *("PBS_BATCH_SERVICE_PORT_DIS", "PBS_DATA_SERVICE_", "PBS_DAEMON_SERVICE_", "PBS_LEAF_"),
    *("PBS_COMM_", "PBS_MOM_NODE_NAME", "PBS_AUTH_", "PBS_ENCRYPT_METHOD", "PBS_INTERACTIVE_"),
    "PBS_SUPPORTED_AUTH_METHODS",
    # They tell a command that it runs in a job, which would be one of the machine's scheduler.
    *("PBS_JOBID", "PBS_JOBCOOKIE", "PBS_JOB_KEY", "PBS_ENVIRONMENT", "PBS_NODEFILE"),
    *("PBS_NODENUM", "PBS_TASKNUM", "PBS_MOMPORT", "PBS_O_"),
)
COMMANDS = (
    *("qalter", "qdel", "qdisable", "qenable", "qhold", "qmgr", "qmove", "qmsg", "qorder"),
    *("qrerun", "qrls", "qrun", "qselect", "qsig", "qstart", "qstat", "qstop", "qsub", "qterm"),
    "pbsnodes",
)
_FILE, _FORMAT = "access.json", 1


def require_local_node(section: str, host: str) -> None:
    """A private server with a node elsewhere would have its resets kill processes there."""
    if not machine.is_this_host(host):
        raise Mistake(f"a private scheduler has no other host, such as {host}", section)


class Access(NamedTuple):
    """Who may use a private server. It is kept beside the home, and so outlasts a wipe."""

    manager: str
    """The owner. Empty for root, who always is one."""
    uses_host_list: bool
    """Whether the server itself must turn other hosts away, since no firewall does."""

    @classmethod
    def save_for(cls, place: PrivatePlace) -> None:
        access = cls("" if place.owner == "root" else place.owner, not place.is_firewalled)
        (place.folder / _FILE).write_text(json.dumps({**access._asdict(), "format": _FORMAT}))

    @classmethod
    def of(cls, home: str) -> Access | None:
        """None unless it is a private scheduler with places of its own."""
        file = Path(home).with_name(_FILE)
        if not (private_tags.tag_of(home) and file.exists()):
            return None
        saved = json.loads(file.read_text())
        return cls(saved["manager"], saved["uses_host_list"])

    def enforced(self, server: Mapping[str, str]) -> dict[str, str]:
        """These attributes of the server, changed as far as the access needs."""
        wanted = dict(server)
        managers = [one for one in wanted.get("managers", "").split(",") if one]
        if self.manager and f"{self.manager}@*" not in managers:
            wanted["managers"] = ",".join(sorted([*managers, f"{self.manager}@*"]))
        if self.uses_host_list:
            # With no list, the server admits only its own host.
            wanted["acl_host_enable"] = "True"
            wanted.pop("acl_hosts", None)
        return wanted
