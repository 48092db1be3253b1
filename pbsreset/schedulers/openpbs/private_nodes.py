"""The named nodes of a private OpenPBS. Each has a MoM of its own, and all are on this host.

The first has the MoM in PBS_HOME. The others are further MoMs, whose configuration files are links
to the first one's, so that one baseline covers all.
"""

from __future__ import annotations

import os
import shutil
import socket
from pathlib import Path

from pbsreset.plugin import Configuration, Portability, PrivatePlace
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import conf, further_moms
from pbsreset.schedulers.pbs_family.private import Access
from pbsreset.toolkit.configuration import of_kind

_NAME = "PBS_MOM_NODE_NAME"
_FOLDERS = ("aux", "checkpoint", "mom_logs", "spool", "undelivered", "mom_priv", "mom_priv/jobs")
_HOOK_FOLDERS = ("mom_priv/hooks", "mom_priv/hooks/tmp")
_SHARED = ("pbs_environment", "mom_priv/config", "mom_priv/prologue", "mom_priv/epilogue")
_IDENTITY = ("Port", "resources_available.host", "resources_available.vnode")


def set_up(place: PrivatePlace, first_home: str) -> None:
    """Name the first node in pbs.conf, and make the others' homes and files."""
    first = place.folder / "pbs.conf"
    settings = first.read_text()
    first.write_text(f"{settings}{_NAME}={place.nodes[0]}\n")
    for number, name in list(enumerate(place.nodes))[1:]:
        home, (port, manager_port) = place.folder / f"mom{number + 1}", place.ports_of_node(number)
        home.mkdir()
        for folder in (*_FOLDERS, *_HOOK_FOLDERS):
            model = os.stat(f"{first_home}/{folder}")
            (home / folder).mkdir()
            shutil.chown(home / folder, model.st_uid, model.st_gid)
            (home / folder).chmod(model.st_mode)
        for shared in _SHARED:
            (home / shared).symlink_to(Path(first_home, shared))
        own = {"PBS_HOME": home, _NAME: name, "PBS_MOM_SERVICE_PORT": port}
        own |= {"PBS_MANAGER_SERVICE_PORT": manager_port}
        own |= {f"PBS_START_{daemon}": 0 for daemon in ("SERVER", "SCHED", "COMM")}
        lines = [line for line in settings.splitlines() if line.partition("=")[0] not in own]
        lines += [f"{key}={value}" for key, value in own.items()]
        (place.folder / f"pbs.conf.{number + 1:03}").write_text("\n".join(lines) + "\n")


def _further() -> dict[str, conf.Conf] | None:
    """The settings of each further MoM, by its home. None unless there are named nodes."""
    ours = conf.load()
    if _NAME not in ours.values or not Access.of(ours.home):
        return None
    found = further_moms.find(ours, ()).items()
    return dict(sorted(found, key=lambda pair: pair[1].path))


def identities() -> Configuration:
    """For each node's section, what sets it apart from the others. The first comes first."""
    if (further := _further()) is None:
        return {}
    return {
        f"node {name}": dict(zip(_IDENTITY, (further_moms.port(one), name, name)))
        for one in (conf.load(), *further.values())
        if (name := one.values.get(_NAME))
    }


def further_daemons() -> set[str]:
    """The MoMs that share the first one's files."""
    return {further_moms.PREFIX + home for home in _further() or ()}


def create(cluster: PbsCluster) -> None:
    """Create the named nodes in a new server, in place of the one that pbs_habitat has made."""
    if not (wanted := identities()):
        return
    present = cluster.server.status("node", attributes=["resources_available"])
    kept = [
        name
        for name, node in present.items()
        if node.get(_IDENTITY[1]) == name and f"node {name}" in wanted
    ]
    for name in present.keys() - kept:
        cluster.server.manage("delete", "node", name)
    for values in wanted.values():
        if (name := values[_IDENTITY[1]]) not in kept:
            cluster.server.create(
                "node",
                name,
                {"Mom": socket.gethostname(), "Port": values["Port"], _IDENTITY[1]: name},
            )
    cluster.revive()
    cluster.after_start()


def installed(usual: Portability) -> Configuration:
    """A new installation's sections, with the named nodes in place of the host's."""
    if not (nodes := identities()):
        return usual.installed
    (host,) = of_kind(usual.installed, "node")
    rest = {name: values for name, values in usual.installed.items() if name != host}
    return rest | {section: usual.installed[host] | own for section, own in nodes.items()}


def with_hosts_values(wanted: Configuration, usual: Portability) -> Configuration:
    """What a baseline file says of this host's node holds for each of the named ones."""
    nodes, hosts = identities(), of_kind(usual.installed, "node")
    if not nodes or hosts[0] in nodes or hosts[0] not in wanted:
        return wanted
    plain, result = installed(usual), dict(wanted)
    shared = {key: value for key, value in result.pop(hosts[0]).items() if key not in _IDENTITY}
    for section in nodes.keys() & result.keys():
        own = {key: one for key, one in result[section].items() if plain[section].get(key) != one}
        result[section] = result[section] | shared | own
    return result
