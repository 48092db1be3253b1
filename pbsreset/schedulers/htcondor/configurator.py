"""Reads HTCondor's configuration, and brings it back.

A changed file or setting is undone with a restart, since condor_reconfig leaves many as they were.
"""

from __future__ import annotations

import os
import re

from pbsreset.plugin import Configuration, Mistake, Portability, Refused
from pbsreset.schedulers.htcondor import site
from pbsreset.schedulers.htcondor.onhost.config import parse
from pbsreset.schedulers.htcondor.onhost.layout import drop_added_files
from pbsreset.schedulers.htcondor.pool import Pool
from pbsreset.toolkit.configuration import files_of, hosts_of, name_of, of_kind, stale_files
from pbsreset.toolkit.configurator import Configurator

# For each of a submitter's settings: its name in the negotiator's answer, and the option to set it.
_PRIORITIES = {
    "factor": ("PriorityFactor", "-setfactor"),
    "ceiling": ("Ceiling", "-setceil"),
    "floor": ("Floor", "-setfloor"),
}
_NUMBERED = re.compile(r'^([A-Za-z]+)(\d+) = "?(.*?)"?$', re.MULTILINE)
# The settings that say where a pool is and who may use it. An import leaves them as they are.
_LOCAL_LINES = (
    r"(?i)\s*(RELEASE_DIR|LIBEXEC|LOCAL_DIR|LOG|SPOOL|EXECUTE|LOCK|RUN|PROCD_ADDRESS|\w+_CONFIG_"
    r"(FILE|DIR)|CONDOR_(HOST|IDS)|COLLECTOR_HOST|NETWORK_INTERFACE|BIND_ALL_INTERFACES|SCHEDD_NAME"
    r"|USE_SHARED_PORT|SCHEDD_CLUSTER_INITIAL_VALUE|ALLOW_\w+|SEC_\w+)\s*="
)
_WITH_RUNTIME_SETTINGS = ("master", "collector", "negotiator", "schedd", "startd")


def parse_priorities(listing: str, default_factor: float) -> Configuration:
    """Of the submitters that have any setting. `listing` is from `condor_userprio -long`."""
    records: dict[str, dict[str, str]] = {}
    for attribute, number, value in _NUMBERED.findall(listing):
        records.setdefault(number, {})[attribute] = value
    defaults, found = {"factor": default_factor, "ceiling": -1, "floor": 0}, {}
    for record in records.values():
        values = {
            key: record[attribute]
            for key, (attribute, _) in _PRIORITIES.items()
            if float(record.get(attribute, defaults[key])) != defaults[key]
        }
        if values and "Name" in record and record.get("IsAccountingGroup") != "true":
            found[f"submitter {record['Name']}"] = values
    return found


class CondorConfigurator(Configurator[Pool]):
    def objects(self) -> Configuration:
        pool, config, found = self.cluster, self.cluster.config, Configuration()
        if not site.facts(config).server_is_here:
            raise Refused("baselines need the schedd and the collector to be on this host")
        if "NEGOTIATOR" in config.daemons:
            pool.require("negotiator", "collector")
            listing = pool.tool("condor_userprio", "-allusers", "-negotiator", "-long")
            found |= parse_priorities(listing, float(config["DEFAULT_PRIO_FACTOR"]))
        may_have_any = config["ENABLE_RUNTIME_CONFIG"].lower() in ("true", "1")
        for daemon in _WITH_RUNTIME_SETTINGS if may_have_any else ():
            if daemon.upper() in config.daemons:
                pool.require(daemon)
                summary = pool.tool("condor_config_val", f"-{daemon}", "-summary")
                if part := summary.partition("\n# from <runtime>\n")[2]:
                    found[f"runtime {daemon}"] = parse(part.partition("\n# from ")[0])
        return found

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        pool = self.cluster
        runtime = of_kind(wanted | present, "runtime")
        if any(wanted.get(section) != present.get(section) for section in runtime) or any(
            stale_files(wanted, present, host) for host in hosts_of(wanted)
        ):
            # Stop before writing: the next run starts dead daemons, but cannot tell outdated ones.
            pool.stop()
            self.write_files(wanted, present)
            pool.revive()
            self._set_at_run_time(wanted)
            present = self.objects()
        for section in of_kind(wanted | present, "submitter"):
            if wanted.get(section) != present.get(section):
                if section in present:
                    pool.tool("condor_userprio", "-delete", name_of(section))
                for key, value in wanted.get(section, {}).items():
                    pool.tool("condor_userprio", _PRIORITIES[key][1], name_of(section), value)
        # Wait for the effects, since the daemons answer before they act.
        for _ in self.context.deadline.poll("the daemons to take their settings"):
            if self.objects().items() >= _held_by_daemons(wanted).items():
                return

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        hosts = hosts_of(wanted)
        present = self.files(hosts, wanted) if present is None else present
        # Hide the added files from the toolkit, which would remove them all.
        known = {section: present[section] for section in wanted.keys() & present.keys()}
        written = super().write_files(wanted, known)
        self.cluster.each(drop_added_files, {one: (list(files_of(wanted, one)),) for one in hosts})
        self.cluster.config = site.load(self.context)
        return written

    def portability(self, present: Configuration) -> Portability:
        config = self.cluster.config
        folders = [*config.words("LOCAL_CONFIG_DIR"), config["PERSISTENT_CONFIG_DIR"]]

        def check(wanted: Configuration) -> Configuration:
            for section in set(of_kind(wanted, "file")) - present.keys():
                name = section.split(" ", 2)[2]
                if os.path.isabs(name) and os.path.dirname(name) not in folders:
                    raise Mistake(f"this pool does not read {name}", section)
            for section in of_kind(wanted, "submitter"):
                for key, value in wanted[section].items():
                    if key not in _PRIORITIES or not re.fullmatch(r"\d+(\.\d+)?", value):
                        raise Mistake(f"give a number for {', '.join(_PRIORITIES)}", section, key)
                    wanted[section][key] = str(float(value)) if key == "factor" else value
            return wanted

        return Portability(
            installed={key: present[key] for key in of_kind(present, "file") if key.endswith("/")},
            local_lines={".*": _LOCAL_LINES},
            kinds=("submitter", "runtime"),
            check=check,
        )

    def _set_at_run_time(self, wanted: Configuration) -> None:
        for section in of_kind(wanted, "runtime"):
            daemon = name_of(section)
            for key, value in wanted[section].items():
                self.cluster.tool("condor_config_val", f"-{daemon}", "-rset", f"{key} = {value}")
            self.cluster.tool("condor_reconfig", "-daemon", daemon)


def _held_by_daemons(wanted: Configuration) -> Configuration:
    return {section: wanted[section] for section in of_kind(wanted, "submitter", "runtime")}
