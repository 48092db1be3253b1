"""Reads HTCondor's configuration, and brings it back.

A changed file or setting is undone with a restart, since condor_reconfig leaves many as they were.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from pbsreset.plugin import Configuration, Portability, Refused, ResetFailed, TimedOut
from pbsreset.schedulers.htcondor import portable
from pbsreset.schedulers.htcondor.daemons import Pool, load_config, site_facts
from pbsreset.schedulers.htcondor.onhost import layout
from pbsreset.schedulers.htcondor.onhost.config import parse
from pbsreset.toolkit.configuration import files_of, hosts_of, name_of, of_kind, stale_files
from pbsreset.toolkit.configurator import Configurator, Difference
from pbsreset.toolkit.onhost import file_records

# For each of a submitter's settings: its name in the negotiator's answer, and the option to set it.
_PRIORITIES = {
    "factor": ("PriorityFactor", "-setfactor"),
    "ceiling": ("Ceiling", "-setceil"),
    "floor": ("Floor", "-setfloor"),
}
_NUMBERED = re.compile(r'^([A-Za-z]+)(\d+) = "?(.*?)"?$', re.MULTILINE)
# A daemon takes a setting at once. One that it has not taken by then is reported as a difference.
_SETTLING_SECONDS = 10.0


def parse_priorities(listing: str) -> Configuration:
    """`listing` is from `condor_userprio -long`."""
    records: dict[str, dict[str, str]] = {}
    for attribute, number, value in _NUMBERED.findall(listing):
        records.setdefault(number, {})[attribute] = value
    return {
        f"submitter {record['Name']}": {
            key: record[name] for key, (name, _) in _PRIORITIES.items() if name in record
        }
        for record in records.values()
        if "Name" in record and record.get("IsAccountingGroup") != "true"
    }


class CondorConfigurator(Configurator[Pool]):
    def objects(self) -> Configuration:
        pool, config, found = self.cluster, self.cluster.config, Configuration()
        if not site_facts(config).server_is_here:
            raise Refused("baselines need the schedd and the collector to be on this host")
        if "NEGOTIATOR" in config.daemons:
            pool.require("negotiator", "collector")
            listing = pool.tool("condor_userprio", "-allusers", "-negotiator", "-long")
            found |= self._without_defaults(parse_priorities(listing))
        may_have_any = config["ENABLE_RUNTIME_CONFIG"].lower() in ("true", "1")
        for daemon in portable.WITH_RUNTIME_SETTINGS if may_have_any else ():
            if daemon.upper() in config.daemons:
                pool.require(daemon)
                summary = pool.tool("condor_config_val", f"-{daemon}", "-summary")
                if part := summary.partition("\n# from <runtime>\n")[2]:
                    found[f"runtime {daemon}"] = parse(part.partition("\n# from ")[0])
        return found

    def drift(self, wanted: Configuration) -> list[Difference]:
        return super().drift(self._without_defaults(wanted))

    def unread_files(
        self, names: Mapping[str, list[str]], moment: float
    ) -> Mapping[str, list[str]]:
        """Folders count too, since one changes when a file that was added is taken out again."""
        asked = {host: ({name: ["master"] for name in names[host]}, moment) for host in names}
        return self.cluster.each(file_records.newer_than_readers, asked)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        pool = self.cluster
        runtime = of_kind(wanted | present, "runtime")
        if any(wanted.get(section) != present.get(section) for section in runtime) or any(
            stale_files(wanted, present, host) for host in hosts_of(wanted)
        ):
            # Stop the daemons before writing. If this run is killed, the next one starts dead
            # daemons, but could not tell that a running one has old settings.
            pool.stop()
            with self.trying_files(wanted, present):
                self.write_files(wanted)
                pool.revive()
            self._set_at_run_time(wanted)
            present = self.read(wanted)
        wanted = self._without_defaults(wanted)
        for section in of_kind(wanted | present, "submitter"):
            if wanted.get(section) != present.get(section):
                if section in present:
                    pool.tool("condor_userprio", "-delete", name_of(section))
                for key, value in wanted.get(section, {}).items():
                    pool.tool("condor_userprio", _PRIORITIES[key][1], name_of(section), value)
        self._await_settings(wanted)
        added = [one for one in of_kind(present, "file") if one not in wanted]
        if added := [one for one in added if not one.endswith("/")]:
            _, host, name = added[0].split(" ", 2)
            raise ResetFailed(
                f"{name} on {host} is read but is not in the baseline, and may be somebody's only "
                "copy; move it away, or save the baseline again"
            )

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        records = {host: (files_of(wanted, host),) for host in hosts_of(wanted)}
        changed = self.cluster.each(layout.replace_configuration_files, records)
        try:
            config = load_config(self.context)
            site_facts(config)
        except Refused as refusal:
            raise ResetFailed(f"the baseline's files cannot be used: {refusal}") from None
        self.cluster.config = config
        return {host: names for host, names in changed.items() if names}

    def portability(self, present: Configuration) -> Portability:
        return portable.portability(self.cluster.config, present)

    def _without_defaults(self, configuration: Configuration) -> Configuration:
        """Not for an import to do, since the default factor depends on the baseline's files."""
        factor = float(self.cluster.config["DEFAULT_PRIO_FACTOR"])
        defaults, kept = {"factor": factor, "ceiling": -1, "floor": 0}, dict(configuration)
        for section in of_kind(configuration, "submitter"):
            given = kept.pop(section)
            if values := {key: one for key, one in given.items() if float(one) != defaults[key]}:
                kept[section] = values
        return kept

    def _await_settings(self, wanted: Configuration) -> None:
        """The daemons answer before they act."""
        deadline = self.context.deadline
        held = {section: wanted[section] for section in of_kind(wanted, "submitter", "runtime")}
        with suppress(TimedOut), deadline.limited(deadline.allowance(_SETTLING_SECONDS)):
            for _ in deadline.poll("the daemons to take their settings"):
                if self.objects().items() >= held.items():
                    return

    def _set_at_run_time(self, wanted: Configuration) -> None:
        for section in of_kind(wanted, "runtime"):
            daemon = name_of(section)
            for key, value in wanted[section].items():
                self.cluster.tool("condor_config_val", f"-{daemon}", "-rset", f"{key} = {value}")
            self.cluster.tool("condor_reconfig", "-daemon", daemon)
