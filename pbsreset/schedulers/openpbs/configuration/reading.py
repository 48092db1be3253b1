"""Takes the configuration from the server and the hosts, leaving out what changes by itself."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import attributes
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.pbs_family.server import Objects, Server, node_states
from pbsreset.toolkit.configuration import name_of, of_kind
from pbsreset.toolkit.onhost import daemon_control

_COUNTS = {"total_jobs", "state_count", "resources_assigned", "pbs_version"}
_NOT_CONFIGURATION = {
    "server": _COUNTS
    | {"server_state", "server_host", "license_count", "FLicenses"}
    | {"power_provisioning", "provision_enable"},
    "sched": {"state", "pbs_version"},
    "queue": _COUNTS | {"hasnodes"},
    "node": _COUNTS
    | {"state", "ntype", "pcpus", "jobs", "resv", "maintenance_jobs", "topology_info"}
    | {"license", "license_info", "last_state_change_time", "last_used_time"},
    "hook": {"type"},
    "pbshook": {"type"},
}
_NAME_OF_A_RESERVATIONS_QUEUE = re.compile(r"[RSM]\d+")
_COMMENT_BY_THE_SERVER = re.compile(r"node down(: .*)?$")


def is_not_configuration(kind: str, key: str) -> bool:
    return key.partition(".")[0] in _NOT_CONFIGURATION.get(kind, ())


def hooks_folder() -> Path:
    return Path(conf.load().home, "server_priv", "hooks")


def hook_texts(folder: Path, name: str) -> dict[str, str]:
    texts = {}
    for key, suffix in attributes.HOOK_TEXTS.items():
        with suppress(FileNotFoundError):
            texts[key] = (folder / f"{name}.{suffix}").read_bytes().decode(errors="surrogateescape")
    return {key: text for key, text in texts.items() if text}


def objects(server: Server, kinds: Iterable[str] = attributes.OBJECTS) -> Configuration:
    found, folder = {}, hooks_folder()
    for kind in kinds:
        for name, shown in _listed(server, kind).items():
            values = {
                key: value
                for key, value in shown.items()
                if value and not is_not_configuration(kind, key)
            }
            if kind in attributes.HOOKS:
                values |= hook_texts(folder, name)
            if kind == "node" and "offline" in node_states(shown):
                values["state"] = "offline"
            if kind == "node" and _COMMENT_BY_THE_SERVER.match(values.get("comment", "")):
                del values["comment"]
            found["server" if kind == "server" else f"{kind} {name}"] = values
    return attributes.without_agreeing_mirrors(found)


def _listed(server: Server, kind: str) -> Objects:
    listed = server.status(kind)
    if kind == "queue" and any(map(_NAME_OF_A_RESERVATIONS_QUEUE.fullmatch, listed)):
        for reservation in server.status("reservation", attributes=["queue"]).values():
            listed.pop(reservation.get("queue", ""), None)
    return listed


def scheduler_folders(configuration: Configuration) -> dict[str, str]:
    """For each scheduler's daemon, the name that its folder has among the files."""
    home, folders = conf.load().home, {"pbs_sched": "sched_priv"}
    for section in of_kind(configuration, "sched"):
        if section != "sched default" and "sched_priv" in configuration[section]:
            path = os.path.realpath(configuration[section]["sched_priv"])
            folders[f"pbs_sched {name_of(section)}"] = path.removeprefix(f"{home}/")
    return folders


def further_schedulers(cluster: PbsCluster, hosts: Iterable[str]) -> Configuration:
    """Which further schedulers run. For every other daemon, pbs.conf says whether it should."""
    found = {
        f"daemons {host}": {name: "running" for name in names if name.startswith("pbs_sched ")}
        for host, names in cluster.each(daemon_control.running, dict.fromkeys(hosts, ())).items()
    }
    return {section: running for section, running in found.items() if running}
