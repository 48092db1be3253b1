"""Reads HTCondor's configuration, and brings it back.

A changed file or setting is undone with a restart, since condor_reconfig leaves many as they were.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from pbsreset.plugin import Configuration, Portability, Refused, ResetFailed, TimedOut
from pbsreset.schedulers.htcondor import portable, queue_log
from pbsreset.schedulers.htcondor.daemons import Pool, is_here, load_config, parse_ads, site_facts
from pbsreset.schedulers.htcondor.onhost import layout
from pbsreset.schedulers.htcondor.onhost.config import parse
from pbsreset.schedulers.htcondor.portable import DISABLED_USERS, DRAINING, SCHEDD
from pbsreset.toolkit.configuration import (
    files_of,
    hosts_of,
    kind_of,
    name_of,
    of_kind,
    stale_files,
)
from pbsreset.toolkit.configurator import Configurator, Difference
from pbsreset.toolkit.onhost import file_records, files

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


def _disabled_users(configuration: Configuration) -> set[str]:
    return set(configuration.get(SCHEDD, {}).get(DISABLED_USERS, "").split())


class CondorConfigurator(Configurator[Pool]):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        # The startds' addresses and the users, as `objects` last found them.
        self._startd_addresses: dict[str, str] = {}
        self._users: set[str] = set()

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
        return found | self._nodes() | self._schedd()

    def _nodes(self) -> Configuration:
        """Ask this host's startd itself, since the collector hears of a drain seconds later."""
        pool, config, hosts = self.cluster, self.cluster.config, self.context.hosts
        query = ("condor_status", "-json", "-attributes", "Machine,MyAddress,Draining")
        slots = []
        if hosts.others:
            pool.require("collector")
            listed = parse_ads(pool.tool(*query))
            slots += [(ad["Machine"], ad) for ad in listed if not is_here(config, ad["Machine"])]
        if "STARTD" in config.daemons:
            pool.require("startd")
            address = files.text(config["STARTD_ADDRESS_FILE"]).partition("\n")[0]
            slots += [(hosts.here, ad) for ad in parse_ads(pool.tool(*query, "-direct", address))]
        self._startd_addresses = {host: ad["MyAddress"] for host, ad in slots}
        drained = {host for host, ad in slots if ad.get("Draining")}
        return {f"node {host}": {DRAINING: str(host in drained).lower()} for host, _ in slots}

    def _schedd(self) -> Configuration:
        """Empty for a release that keeps no records of users."""
        if not os.path.exists(self.cluster.config.program("condor_qusers")):
            return {}
        self.cluster.require("schedd")
        users = parse_ads(self.cluster.tool("condor_qusers", "-long:json"))
        self._users = {ad["User"] for ad in users}
        disabled = sorted(ad["User"] for ad in users if not ad.get("Enabled", True))
        return {SCHEDD: {DISABLED_USERS: " ".join(disabled)}}

    def expected(self, wanted: Configuration, present: Configuration) -> Configuration:
        """A drain or a user of which the baseline says nothing stays as somebody has set it."""
        others = {
            name: one for name, one in wanted.items() if kind_of(name) not in (SCHEDD, "node")
        }
        ours = {name: wanted.get(name, present[name]) for name in of_kind(present, SCHEDD, "node")}
        if SCHEDD in ours:
            ours[SCHEDD] = {DISABLED_USERS: " ".join(sorted(_disabled_users(ours)))}
        return others | ours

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
        # Only a user with a record can be disabled, and a new spool has none.
        unknown = sorted(_disabled_users(wanted) - self._users)
        if (
            unknown
            or any(wanted.get(section) != present.get(section) for section in runtime)
            or any(stale_files(wanted, present, host) for host in hosts_of(wanted))
        ):
            # Stop the daemons before writing. If this run is killed, the next one starts dead
            # daemons, but could not tell that a running one has old settings.
            pool.stop()
            if unknown:
                queue_log.add_users(queue_log.path(pool.config), unknown)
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
        self._switch_nodes_and_users(wanted, present)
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
        """Drop the submitters' values that equal the defaults.

        An import cannot do this, since the default factor depends on the baseline's files.
        """
        factor = float(self.cluster.config["DEFAULT_PRIO_FACTOR"])
        defaults, kept = {"factor": factor, "ceiling": -1, "floor": 0}, dict(configuration)
        for section in of_kind(configuration, "submitter"):
            given = kept.pop(section)
            if values := {key: one for key, one in given.items() if float(one) != defaults[key]}:
                kept[section] = values
        return kept

    def _switch_nodes_and_users(self, wanted: Configuration, present: Configuration) -> None:
        for section in set(of_kind(wanted, "node")) & present.keys():
            if wanted[section] != present[section]:
                cancel = ["-cancel"] if wanted[section][DRAINING] == "false" else []
                self.cluster.tool("condor_drain", *cancel, self._startd_addresses[name_of(section)])
        was, now = _disabled_users(wanted), _disabled_users(present)
        for option, users in (("-disable", was - now), ("-enable", now - was)):
            for user in sorted(users):
                self.cluster.tool("condor_qusers", option, "-user", user)

    def _await_settings(self, wanted: Configuration) -> None:
        """The daemons answer before they act."""
        deadline = self.context.deadline
        held = {section: wanted[section] for section in of_kind(wanted, *portable.KINDS)}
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
