"""Gets the daemons to act on a changed configuration.

`plan` decides which files a host gets, and which of its daemons need a signal or a restart.
`Moms` then waits until the server and the MoMs have told each other of the changes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import attributes
from pbsreset.schedulers.openpbs.configuration.attributes import ARCH, CPUS, Pair
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.openpbs.onhost.config_files import DEFINITIONS, FORGET_VNODES, MOM_CONFIG
from pbsreset.schedulers.pbs_family.server import node_states
from pbsreset.toolkit.configuration import files_of, name_of, of_kind, stale_files
from pbsreset.toolkit.configurator import REWRITTEN
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import daemon_control
from pbsreset.toolkit.onhost.file_records import Record

MOM = "pbs_mom"
_MEMORY = "resources_available.mem"
_STANDARD_DAEMONS = {"pbs_comm", MOM, "pbs_sched", "pbs_server"}

# SIGHUP puts these back to their defaults before the config is read. Any other option keeps the
# value of a line that has gone, or piles up.
_RESET_BY_SIGHUP = {
    *("$action", "$attach_allow", "$cputmult", "$enforce", "$gen_nodefile_on_sister_mom"),
    *("$ideal_load", "$job_launch_delay", "$jobdir_root", "$kbd_idle", "$max_check_poll"),
    *("$max_load", "$min_check_poll", "$reject_root_scripts", "$report_hook_checksums"),
    *("$restart_background", "$restart_transmogrify", "$restrict_user", "$restricted"),
    *("$restrict_user_exceptions", "$restrict_user_maxsysid", "$sister_join_job_alarm"),
    *("$suspendsig", "$wallmult"),
}
# Tests often set these two. Having the MoM read their defaults saves a restart.
_KNOWN_DEFAULTS = {"$logevent": "1023", "$prologalarm": "30"}
_DEFINITION = re.compile(r"^\s*([^\s:#$]+)\s*:\s*([\w.-]+)\s*=", re.MULTILINE)
_NOT_REPORTING = {"down", "state-unknown", "initializing"}
# Restart a MoM that is this late. One that has lost its server reconnects at growing intervals,
# while a new one connects within two seconds, and is then sent whatever it has missed.
_RESTART_AFTER_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 30.0


@dataclass
class Reload:
    """The files that one host gets, and what makes its daemons read them."""

    files: dict[str, Record | None] = field(default_factory=dict)
    stop: set[str] = field(default_factory=set)
    """The daemons to stop. Those that the baseline runs are then started again."""
    signal: set[str] = field(default_factory=set)
    mom_preamble: str = ""
    """Lines that the MoM reads once before its config, to reset what SIGHUP would keep."""
    released: set[attributes.Pair] = field(default_factory=set)
    """Vnode attributes to unset first: the server ignores a MoM's value for one set by qmgr."""


def plan(
    wanted: Configuration,
    present: Configuration,
    host: str,
    vnodes: list[str],
    scheduler_folders: Mapping[str, str],
) -> Reload:
    was, now = files_of(wanted, host), files_of(present, host)
    reload = Reload(stale_files(wanted, present, host))
    # Have any file that is written read again, even if only its mode changes: a file that is newer
    # than its daemon's last reading counts as an unapplied edit.
    texts = {name: (_content(was, name), _content(now, name)) for name in reload.files}
    edited = {name for name, (old, new) in texts.items() if old != new}
    running = present.get(f"daemons {host}", {}).keys()
    reload.stop |= running - wanted.get(f"daemons {host}", {}).keys()
    if any(name == "pbs.conf" or name.endswith("pbs_environment") for name in reload.files):
        reload.stop |= _STANDARD_DAEMONS | running
    for daemon, folder in scheduler_folders.items():
        section = f"sched {name_of(daemon)}"
        places = [side.get(section, {}).get("sched_priv") for side in (wanted, present)]
        if daemon in running and places[0] != places[1]:
            reload.stop.add(daemon)
        if any(name.startswith(f"{folder}/") for name in reload.files):
            reload.signal.add(daemon)
    if any(name == MOM_CONFIG or name.startswith(DEFINITIONS) for name in reload.files):
        reload.signal.add(MOM)
    if any(REWRITTEN in now.get(name, {}) for name in reload.files if name.startswith(MOM_CONFIG)):
        # The version that the MoM has read is unknown, and may have options that SIGHUP keeps.
        reload.stop.add(MOM)
    elif MOM_CONFIG in edited:
        _plan_mom_options(reload, *texts[MOM_CONFIG])
    # A MoM keeps every vnode that a file or hook gave it, until it restarts or is told otherwise.
    if _startup_differs(wanted, present):
        reload.stop.add(MOM)
    elif any(name.startswith(DEFINITIONS) for name in edited):
        if _needs_only_its_own_vnode(wanted, was, vnodes):
            reload.mom_preamble += FORGET_VNODES
        else:
            reload.stop.add(MOM)
    if vnodes:
        definitions = [_content(was, name) for name in was if name.startswith(DEFINITIONS)]
        _plan_vnodes(reload, wanted, present, vnodes, "\n".join(definitions))
    reload.signal -= reload.stop
    return reload


def _content(files: Configuration, name: str) -> str:
    return files.get(name, {}).get("content", "")


def _needs_only_its_own_vnode(
    wanted: Configuration, files: Configuration, vnodes: list[str]
) -> bool:
    """If so, the MoM can be told to drop all others, two seconds quicker than by a restart."""
    hooks = [wanted[section] for section in of_kind(wanted, *attributes.HOOKS)]
    return not (
        len(vnodes) != 1
        or any(name.startswith(DEFINITIONS) for name in files)
        or "$vnodedef_additive" in _options(_content(files, MOM_CONFIG))
        or any(
            hook.get("enabled") == "true" and "exechost_startup" in attributes.events(hook)
            for hook in hooks
        )
    )


def _startup_differs(wanted: Configuration, present: Configuration) -> bool:
    """Whether an enabled start-up hook differs, other than by being paused for this reset."""
    for section in of_kind(wanted | present, *attributes.HOOKS):
        was, now = wanted.get(section, {}), present.get(section, {})
        keys = attributes.differing(section, was, now)
        may_be_paused = keys == ["enabled"] and any(
            "periodic" in one for one in attributes.events(now)
        )
        for hook in [now] if may_be_paused else [was, now]:
            if (
                keys
                and hook.get("enabled") == "true"
                and "exechost_startup" in attributes.events(hook)
            ):
                return True
    return False


def _plan_mom_options(reload: Reload, was: str, now: str) -> None:
    old, new = _options(was), _options(now)
    changed = {name for name in old | new if old.get(name) != new.get(name)} - _RESET_BY_SIGHUP
    if changed <= _KNOWN_DEFAULTS.keys():
        removed = sorted(changed - old.keys())
        reload.mom_preamble = "".join(f"{name} {_KNOWN_DEFAULTS[name]}\n" for name in removed)
    else:
        reload.stop.add(MOM)


def _options(config: str) -> dict[str, list[list[str]]]:
    """Lines without a dollar sign are resources, which SIGHUP always reads afresh."""
    found: dict[str, list[list[str]]] = {}
    for words in map(str.split, config.split("\n")):
        if words and words[0].startswith("$"):
            found.setdefault(words[0].lower(), []).append(words[1:])
    return found


def _plan_vnodes(
    reload: Reload, wanted: Configuration, present: Configuration, vnodes: list[str], text: str
) -> None:
    defined = {(f"node {name}", key) for name, key in _DEFINITION.findall(text)}
    defined |= {(vnodes[0], _MEMORY), (vnodes[0], ARCH)}
    changed = {
        (section, key)
        for section in vnodes
        for key in attributes.differing(section, wanted[section], present.get(section, {}))
    }
    if set(vnodes) - present.keys():
        # Restart the MoM so that it reports now. A new vnode is unusable for a minute otherwise.
        reload.stop.add(MOM)
    if changed & defined:
        reload.signal.add(MOM)
    # Unset ncpus too: the server then uses the MoM's count of CPUs, without waiting for a report.
    reload.released = {
        (section, key)
        for section, key in changed & (defined | {(vnodes[0], CPUS)})
        if key not in ("state", "sharing") and CPUS in wanted[section]
    }
    if MOM in reload.stop | reload.signal and ARCH in wanted[vnodes[0]]:
        # Unset the arch as a marker: its return shows that the server has had the MoM's report.
        reload.released.add((vnodes[0], ARCH))


class Moms:
    """Waits for what the server and the MoMs exchange in the background."""

    def __init__(self, cluster: PbsCluster, wanted: Configuration) -> None:
        context = cluster.context
        self._cluster, self._context, self._server = cluster, context, cluster.server
        self._wanted = wanted
        self._hooks: set[str] = set()
        self.vnodes: dict[str, list[str]] = {}
        """The wanted vnodes of each known host, its natural vnode first."""
        for mom, vnodes in attributes.vnodes_by_mom(wanted).items():
            if mom in context.hosts.others or is_this_host(mom):
                host = mom if mom in context.hosts.others else context.hosts.here
                self.vnodes.setdefault(host, []).extend(vnodes)

    def _nodes(self) -> Configuration:
        found = self._server.status("node", attributes=["state", "resources_available"])
        return {f"node {name}": values for name, values in found.items()}

    def _hosts_up(self, nodes: Configuration) -> list[str]:
        return [
            host
            for host, (own, *_) in self.vnodes.items()
            if own in nodes and not node_states(nodes[own]) & _NOT_REPORTING
        ]

    def _await(self, what: str, find_late: Callable[[], list[str]]) -> bool:
        """Wait until no host is late. Returns whether one was."""
        deadline = self._context.deadline
        late: list[str] = []
        may_restart, had_to_wait = True, False
        with deadline.limited(_LONGEST_WAIT_SECONDS):
            for waited in deadline.poll(lambda: f"pbs_mom on {', '.join(late)} to {what}"):
                if not (late := sorted(find_late())):
                    break
                had_to_wait = True
                if may_restart and waited > _RESTART_AFTER_SECONDS:
                    may_restart = False
                    self._cluster.stop_on({host: [MOM] for host in late})
                    self._cluster.revive()
        return had_to_wait

    def await_reports(self, released: Collection[Pair]) -> bool:
        """Wait until each MoM has reported its vnodes. Returns whether one had not yet."""

        def find_late() -> list[str]:
            nodes = self._nodes()
            seen = self.vnodes.keys() - self._context.hosts.uninspected.keys()
            return [host for host in seen if self._is_late(host, nodes, released)]

        return self._await("report", find_late)

    def _is_late(self, host: str, nodes: Configuration, released: Collection[Pair]) -> bool:
        own, *further = self.vnodes[host]
        if own not in nodes or node_states(nodes[own]) & _NOT_REPORTING:
            if "state" not in self._wanted[own]:
                return True
            # Wait for an offline host only if it runs a MoM.
            return MOM in self._cluster.each(daemon_control.running, {host: ()}).get(host, ())
        if (own, ARCH) in released and ARCH not in nodes[own]:
            return True
        return any(node_states(nodes.get(vnode, {})) == {"down"} for vnode in further)

    def watch_hook(
        self, name: str, wanted: Mapping[str, str] | None, present: Mapping[str, str] | None
    ) -> None:
        if _runs_on_moms(wanted) or _runs_on_moms(present):
            self._hooks.add(name)

    def await_hooks(self) -> None:
        """Wait until the MoMs that are up have the server's version of each watched hook."""
        names, self._hooks = sorted(self._hooks), set()
        if not names:
            return
        asked = dict.fromkeys(self._hosts_up(self._nodes()), ("mom_priv", names))

        def find_late() -> list[str]:
            hooks = self._server.status("hook") | self._server.status("pbshook")
            # Include deleted hooks: the server keeps their files until the MoMs have confirmed.
            shared = [name for name in names if name not in hooks or _runs_on_moms(hooks[name])]
            originals = config_files.hook_checksums(self._cluster.here, "server_priv", shared)
            lingers = any(file.rpartition(".")[0] not in hooks for file in originals)
            if lingers:
                return list(asked)
            copies = self._cluster.each(config_files.hook_checksums, asked)
            return [host for host in copies if copies[host] != originals]

        self._await(f"take the changes to hook {', '.join(names)}", find_late)


def _runs_on_moms(hook: Mapping[str, str] | None) -> bool:
    return any(event.startswith("exec") for event in attributes.events(hook or {}))
