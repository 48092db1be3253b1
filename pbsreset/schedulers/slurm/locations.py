"""The settings that say where one Slurm runs, which a baseline from another must not change."""

from __future__ import annotations

import re

from pbsreset.plugin import Configuration
from pbsreset.schedulers.slurm.onhost.conf import COMPANIONS, Conf, expand, lines_in, pairs_in
from pbsreset.toolkit import machine
from pbsreset.toolkit.configuration import of_kind

LOCAL_KEYS = (
    r"ClusterName|FirstJobId|Slurmctld(Host|Addr)|Control(Machine|Addr)|Backup(Controller|Addr)"
    r"|FrontendName|CommunicationParameters|SrunPortRange|PluginDir|StateSaveLocation|TmpFS"
    r"|Slurm(ctld|d)?(Port|User|LogFile|PidFile|SpoolDir)|SlurmSchedLogFile"
    r"|Auth(Info|Type|AltTypes|AltParameters)|CredType|CryptoType|JobCredential\w+"
    r"|(TLS|Certmgr|Certgen)(Type|Parameters)|ProfileInfluxDB(Host|User|Pass)"
    r"|AccountingStorage((Backup|External)?Host|Port|User|Pass|Loc|Parameters)"
    r"|JobComp(Host|Port|User|Pass|PassScript|Params)"
)
"""Where and as whom one installation runs. Checked against the keys of 21.08, 22.05 and 26.05."""
# A line may hold several settings. JobCompLoc is a file, or else the address of a service.
LOCAL_LINE = (
    rf"\s*(?=\w+\s*=)((?:[^#\n]|(?<=\\)\n)*\s)?"
    rf"""(({LOCAL_KEYS})\s*=|JobCompLoc\s*=\s*"?\w+://)"""
)
LOGICAL_LINE = re.compile(r"(?=[\s\S])(?:[^#\n]*\\[ \t\r]*(?:#.*)?\n)*.*\n?")
"""With the lines that continue it. A comment may follow the backslash."""

_PLACE_KEYS = ("NodeHostname", "NodeAddr", "BcastAddr", "Port")
_PLACE = re.compile(rf"""(?i)(?<!\s)\s+({"|".join(_PLACE_KEYS)})\s*=\s*("[^"]*"|\S*)""")
_USUAL_SLURMD_PORT = "6818"

Places = dict[str, dict[str, str]]
"""For each node, those of _PLACE_KEYS that its line gives."""


def kept(own: Conf, present: Configuration, imported: Configuration) -> Configuration:
    """The import, with this cluster's nodes where they are and no other cluster's local lines."""
    own_lines = {
        line.strip()
        for section in of_kind(present, "file")
        for line in LOGICAL_LINE.findall(present[section].get("content", ""))
    }
    places = {name: place for line in own.node_lines for name, place in _places(line).items()}
    wanted = dict(imported)
    for section in _settings_files(imported):
        lines = [
            _placed(line, own, places)
            for line in LOGICAL_LINE.findall(imported[section]["content"])
            if line.strip() in own_lines or not re.match(LOCAL_LINE, line, re.I)
        ]
        wanted[section] = imported[section] | {"content": "".join(lines)}
    for section in of_kind(imported, "node"):
        wanted[section] = {
            key: value
            for key, value in imported[section].items()
            if key not in ("NodeAddr", "NodeHostName")
            or value == present.get(section, {}).get(key)
            or machine.is_this_host(value)
        }
    return wanted


def controller_elsewhere(wanted: Configuration, here: str) -> str | None:
    """The address, if this host's files would send its commands to a controller on another."""
    files = [one for one in _settings_files(wanted) if one.startswith(f"file {here} ")]
    values: dict[str, str] = {}
    for line in (line for one in files for line in lines_in(wanted[one]["content"])):
        values = dict(pairs_in(line)) | values
    named = values.get("slurmctldhost") or values.get("controladdr") or values.get("controlmachine")
    primary = (values.get("slurmctldaddr") or named or here).partition(",")[0]
    address = primary.rstrip(")").rpartition("(")[2]
    return None if machine.is_this_host(address) else address


def _settings_files(configuration: Configuration) -> list[str]:
    """slurm.conf and its includes. In gres.conf and the like, the same keys lead nowhere."""
    return [
        section
        for section in of_kind(configuration, "file")
        if "content" in configuration[section] and section.split(" ", 2)[-1] not in COMPANIONS
    ]


def _places(line: dict[str, str]) -> Places:
    names = expand(line["nodename"])
    places: Places = {name: {} for name in names}
    for key in _PLACE_KEYS:
        values = expand(line.get(key.lower(), ""))
        for name, value in zip(names, values * len(names) if len(values) == 1 else values):
            places[name][key] = value
    return places


def _placed(line: str, own: Conf, own_places: Places) -> str:
    """A NodeName line, with the addresses and ports that its nodes have in this cluster."""
    text = " ".join(lines_in(line)).strip()
    pairs = pairs_in(text)
    if not pairs or pairs[0][0] != "nodename":
        return line
    by_host = {place.get("NodeHostname", name): place for name, place in own_places.items()}
    typed, places = _places(dict(pairs)), Places()
    for name, place in typed.items():
        host = place.get("NodeHostname", name)
        if name in own_places or name.upper() == "DEFAULT":
            places[name] = own_places.get(name, {})
        elif host in by_host:
            # A further node on a known host has its own port, and that host's addresses.
            places[name] = {key: place[key] for key in place if not key.endswith("Addr")}
            places[name] |= {key: one for key, one in by_host[host].items() if key.endswith("Addr")}
        else:
            places[name] = place
    if places == typed:
        return line
    words = [_PLACE.sub("", text)]
    for key in (key for key in _PLACE_KEYS if any(key in place for place in places.values())):
        port = key == "Port" and (own["SlurmdPort"] or _USUAL_SLURMD_PORT)
        values = [
            place.get(key) or port or place.get("NodeHostname", name)
            for name, place in places.items()
        ]
        words.append(f"{key}={','.join(values)}")
    return " ".join(words) + "\n"
