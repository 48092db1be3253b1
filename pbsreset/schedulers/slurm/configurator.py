"""Slurm's baselines: its configuration files, and what scontrol has changed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial

from pbsreset.plugin import Configuration, Mistake, Portability, Refused, ResetFailed
from pbsreset.schedulers.slurm import confinement, definitions, locations, runtime
from pbsreset.schedulers.slurm.accounts import sections
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import edits, state
from pbsreset.schedulers.slurm.onhost.conf import (
    COMPANIONS,
    INCLUDE,
    LATER_COMPANIONS,
    lines_in,
    pairs_in,
)
from pbsreset.schedulers.slurm.restart import Restart
from pbsreset.toolkit.configuration import files_of, hosts_of, of_kind
from pbsreset.toolkit.configurator import Configurator

_NAMES_THE_DATABASE = re.compile(r"clustername|accountingstorage(type|host|port)")
_UNANSWERED = "slurmdbd"
"""A section that stands for the accounts, if they could not be read."""
# An entry in the controller's section, which marks a baseline that covers LATER_COMPANIONS.
_ALL_FILES = {"later files": "covered"}


class SlurmConfigurator(Configurator[SlurmCluster]):
    def __init__(self, cluster: SlurmCluster, restart: Restart) -> None:
        super().__init__(cluster)
        self._restart, self._restarts = restart, False
        self._has_settled_accounts = False
        """Whether they were read after the jobs had gone, so that none can change them again."""

    def objects(self) -> Configuration:
        found = runtime.read(self.cluster)
        found[runtime.CONTROLLER] |= self.cluster.unlisted.created() | _ALL_FILES
        # Count a file that was edited, even back to what it was, if a restart can settle that.
        # It would otherwise keep every later reset from forgetting finished jobs.
        if edits.unread(self.cluster.here) and self._can_restart():
            found[runtime.CONTROLLER][runtime.FILES] = runtime.CHANGED
        return found

    def files(self, hosts: Iterable[str], known: Configuration) -> Configuration:
        found = super().files(hosts, known)
        if _ALL_FILES.keys() <= known.get(runtime.CONTROLLER, {}).keys():
            return found
        return {name: one for name, one in found.items() if name in known or not _is_later(name)}

    def read(self, wanted: Configuration | None = None) -> Configuration:
        found, cluster = super().read(wanted), self.cluster
        if not cluster.has_database:
            return found
        if wanted is None:
            return found | cluster.slurmdbd.read()
        # Until the files are back, sacctmgr would reach another database or another cluster's rows.
        cluster.slurmdbd.is_same_as_in_baseline = self._database(wanted) == self._database(found)
        if not _accounts(wanted):
            self.context.warn("this baseline has no accounts, so slurmdbd's stay; save it again")
        elif cluster.slurmdbd.is_same_as_in_baseline:
            try:
                found |= cluster.slurmdbd.read(afresh=not self._has_settled_accounts)
            except ResetFailed as error:
                return found | {_UNANSWERED: {"state": str(error)}}
        return found

    def _database(self, configuration: Configuration) -> dict[str, str]:
        files = files_of(configuration, self.context.hosts.here).values()
        lines = (line for record in files for line in lines_in(record.get("content", "")))
        pairs = (pair for line in lines for pair in pairs_in(line))
        return {key: value.lower() for key, value in pairs if _NAMES_THE_DATABASE.fullmatch(key)}

    def expected(self, wanted: Configuration, present: Configuration) -> Configuration:
        accounts = _accounts(wanted)
        rest = {name: one for name, one in wanted.items() if name not in accounts}
        if _UNANSWERED in present:
            rest[_UNANSWERED] = {"state": "answering"}
        accounts = self.cluster.slurmdbd.expected(accounts, present) if _accounts(present) else {}
        return self.cluster.unlisted.expected(rest, present) | accounts

    def configure(self, wanted: Configuration) -> None:
        """A partition may name a QOS, so those are added first and deleted last."""
        cluster, accounts = self.cluster, _accounts(wanted)
        self._has_settled_accounts = False
        present = self.read(wanted)
        if _UNANSWERED in present:
            raise ResetFailed(f"cannot read slurmdbd's accounts: {present[_UNANSWERED]['state']}")
        if _accounts(present) and any(one not in present for one in of_kind(wanted, sections.QOS)):
            cluster.slurmdbd.put_back(accounts, with_removals=False)
        due = self._applicable(wanted, present)
        self.converge(_without_accounts(due), _without_accounts(present))
        if accounts and cluster.has_database:
            if not _accounts(present):
                cluster.slurmdbd.read()
            for complaint in cluster.slurmdbd.put_back(accounts, with_removals=True):
                self.context.warn(complaint)
            self._has_settled_accounts = True

    def provide_qos(self, wanted: Configuration) -> None:
        """Add the baseline's QOS before slurmctld starts on restored files.

        It exits if they name a QOS that does not exist.
        """
        cluster = self.cluster
        texts = (wanted[section].get("content", "") for section in of_kind(wanted, "file"))
        if cluster.has_database and _accounts(wanted) and re.search("(?i)qos *=", "".join(texts)):
            if cluster.own_database:
                cluster.own_database.start()
            cluster.slurmdbd.read()
            cluster.slurmdbd.put_back(_accounts(wanted), with_removals=False)

    def differing(
        self, section: str, wanted: Mapping[str, str], present: Mapping[str, str]
    ) -> list[str]:
        # It is no drift if slurmctld has read its files now, and had not when the baseline was
        # saved.
        settled = [runtime.FILES] if present.get(runtime.FILES) == runtime.IN_FORCE else []
        settled += _ALL_FILES
        # Nor is it drift if a node that was powered down then is up now.
        settled += [] if runtime.POWER in present else [runtime.POWER]
        return [
            key
            for key in super().differing(section, wanted, present)
            if key not in settled
            and not runtime.means_the_same(key, wanted.get(key), present.get(key))
        ]

    def portability(self, present: Configuration) -> Portability:
        local = "(?i)" + "|".join([locations.LOCAL_LINE, *map(re.escape, confinement.OWN_LINES)])
        return Portability(
            local_lines={r"(?!.*\.(lua|yaml)$).*": local},
            kinds=(runtime.CONTROLLER, "node", "partition", *sections.KINDS),
            check=partial(self._check, present),
            implied=self._implied,
            logical_lines=locations.LOGICAL_LINE.findall,
            main_file=self._main_file,
            is_only_included=lambda section: not _is_read_unasked(section),
        )

    def _implied(self, configuration: Configuration) -> Configuration:
        records, main = files_of(configuration, self.context.hosts.here), self._main_file
        texts = {name: record.get("content", "") for name, record in records.items()}
        lines = definitions.inlined(main, texts.get(main, ""), definitions.among(texts))
        defined = definitions.Definitions(lines)
        implied = definitions.implied(defined, self.cluster.site.version, configuration)
        return implied | {runtime.CONTROLLER: implied.get(runtime.CONTROLLER, {}) | _ALL_FILES}

    @property
    def _main_file(self) -> str:
        return os.path.basename(self.cluster.conf.path)

    def _check(self, present: Configuration, wanted: Configuration) -> Configuration:
        conf = self.cluster.conf
        main = f"file {self.context.hosts.here} {self._main_file}"
        for line in map(str.strip, lines_in(wanted[main]["content"])):
            if line and "=" not in line and not INCLUDE.match(line):
                raise Mistake("is not KEY=VALUE", main, "content", line)
        # Only a private Slurm has a munged of its own.
        if self.cluster.here.has_munged:
            wanted = confinement.with_own_private_data(confinement.check(conf, wanted), main)
            wanted = confinement.with_own_script(wanted, present, main)
        if not of_kind(wanted, "node"):
            raise Mistake("there is no node; start from an export", main)
        if any(_is_later(section) and section not in wanted for section in present):
            # The file may be older than such a companion's support, so leave that in place.
            kept = wanted.get(runtime.CONTROLLER, {}).items() - _ALL_FILES.items()
            wanted = wanted | {runtime.CONTROLLER: dict(sorted(kept))}
        from_files = self._implied(wanted)
        wanted = {
            section: definitions.as_shown(section, values, from_files.get(section, {}))
            for section, values in wanted.items()
        }
        accounts = self._imported_accounts(present, _accounts(wanted))
        return locations.kept(conf, present, _without_accounts(wanted)) | accounts

    def _imported_accounts(self, present: Configuration, given: Configuration) -> Configuration:
        """A file with none leaves a site's accounts alone. A private Slurm saves its own."""
        if not self.cluster.own_database:
            return sections.checked(given, present) if given else {}
        if not given:
            return _accounts(present)
        # The owner must still be able to submit jobs.
        owner = f"{sections.USER} {self.cluster.conf['SlurmUser']}"
        own = {owner: present[owner]} if owner in present and owner not in given else {}
        return sections.checked(given | own, present)

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        """Write the baseline's files.

        A file that only a newer Include line brings in is not removed, since it is the user's own.
        """
        elsewhere = locations.controller_elsewhere(wanted, self.context.hosts.here)
        if elsewhere and self.cluster.site.server_is_here:
            raise ResetFailed(
                f"this baseline would point Slurm's commands at the controller on {elsewhere}; "
                "save or import it again"
            )
        present = self.files(hosts_of(wanted), wanted) if present is None else present
        ours = {
            section: record
            for section, record in present.items()
            if section in wanted or _is_read_unasked(section)
        }
        return super().write_files(wanted, ours)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        self.cluster.unlisted.delete_added(wanted, present)
        is_current = present[runtime.CONTROLLER][runtime.FILES] == runtime.IN_FORCE
        if is_current and not self._has_stale_files(wanted, present):
            runtime.put_back(self.cluster, wanted, present)
            if not self._has_stale_objects(wanted):
                return
        # Start again from the files, which is also the only way to unset some values.
        self._reload(wanted, present)
        present = self.objects()
        for complaint in runtime.put_back(self.cluster, self.expected(wanted, present), present):
            self.context.warn(complaint)

    def _has_stale_files(self, wanted: Configuration, present: Configuration) -> bool:
        names = [name for name in {**wanted, **present} if name.startswith("file ")]
        return any(wanted.get(name) != present.get(name) for name in names)

    def _has_stale_objects(self, wanted: Configuration) -> bool:
        present = self.objects()
        wanted = self.expected(wanted, present)
        names = [name for name in {**wanted, **present} if not name.startswith("file ")]
        return any(self.differing(n, wanted.get(n, {}), present.get(n, {})) for n in names)

    def _reload(self, wanted: Configuration, present: Configuration) -> None:
        cluster = self.cluster
        # Restart if possible: reconfiguring cannot change plugins, and a new node kills slurmctld.
        self._restarts = self._can_restart()
        with self.trying_files(wanted, present):
            if self._restarts:
                self._restart_with(wanted, present)
            else:
                self.write_files(wanted, present)
                cluster.read_conf_again()
                nodes = cluster.unlisted.listed
                cluster.scontrol("reconfigure")
                cluster.await_server()
                self._restart.reports.wait(nodes)
                if self._restart.only_edits_hinder:
                    self.context.warn("finished jobs stay listed until the next reset")

    def _restart_with(self, wanted: Configuration, present: Configuration) -> None:
        keeps_nodes = self.cluster.unlisted.need_node_state()
        with self._restart.stopped(with_slurmds=True):
            self._restart.abandon_settings()
            self.write_files(wanted, present)
            self.cluster.read_conf_again()
            if not self.context.request.spares_jobs:
                self._restart.forget_jobs()
            state.forget_settings(self.cluster.here, keeps_nodes)

    def go_back(self, wanted: Configuration, earlier: Configuration) -> None:
        if self._restarts:
            self.cluster.stop()
        super().write_files(earlier, wanted)
        self.cluster.read_conf_again()
        self._restart.start()
        runtime.put_back(self.cluster, earlier, self.objects())

    def _can_restart(self) -> bool:
        site = self.cluster.site
        if site.failover or not (site.server_is_here and site.privileged):
            return False
        try:
            self.cluster.check_restart()
        except Refused:
            return False
        return True


def _accounts(configuration: Configuration) -> Configuration:
    return {section: configuration[section] for section in of_kind(configuration, *sections.KINDS)}


def _without_accounts(configuration: Configuration) -> Configuration:
    accounts = _accounts(configuration)
    return {name: one for name, one in configuration.items() if name not in accounts}


def _is_read_unasked(section: str) -> bool:
    name = section.split(" ", 2)[-1]
    return name in COMPANIONS or name.startswith("plugstack.conf.d/")


def _is_later(section: str) -> bool:
    return section.startswith("file ") and section.split(" ", 2)[-1] in LATER_COMPANIONS
