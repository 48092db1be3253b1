"""Decides what each host's daemons need in order to act on the wanted configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.configuration import sections
from pbsreset.schedulers.openpbs.configuration.sections import ARCH, CPUS
from pbsreset.schedulers.openpbs.onhost.config_files import DEFINITIONS, FORGET_VNODES, MOM_CONFIG
from pbsreset.toolkit.configuration import files_of, name_of, of_kind, stale_files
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


@dataclass
class Reload:
    """For one host."""

    files: dict[str, Record | None] = field(default_factory=dict)
    stop: set[str] = field(default_factory=set)
    """Those that should run are started again."""
    signal: set[str] = field(default_factory=set)
    mom_preamble: str = ""
    released: set[sections.Pair] = field(default_factory=set)
    """Vnodes' keys to unset first, since a value set by hand hides the MoM's from then on."""


def plan(
    wanted: Configuration,
    present: Configuration,
    host: str,
    vnodes: list[str],
    scheduler_folders: Mapping[str, str],
) -> Reload:
    was, now = files_of(wanted, host), files_of(present, host)
    reload = Reload(stale_files(wanted, present, host))
    # Restart only for changed content. Signal for any file that is written, even for its mode
    # alone, or it would count as unread from then on.
    texts = {name: (_content(was, name), _content(now, name)) for name in reload.files}
    edited = {name for name, (old, new) in texts.items() if old != new}
    running = present.get(f"daemons {host}", {}).keys()
    reload.stop |= running - wanted.get(f"daemons {host}", {}).keys()
    if any(name == "pbs.conf" or name.endswith("pbs_environment") for name in edited):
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
    if MOM_CONFIG in edited:
        _plan_mom_options(reload, *texts[MOM_CONFIG])
    # Restart the MoM, or tell it to forget: it keeps every vnode that a file or hook gave it.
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
    """If so, the MoM can be told to forget all others, which is two seconds less than a restart."""
    hooks = [wanted[section] for section in of_kind(wanted, *sections.HOOKS)]
    return not (
        len(vnodes) != 1
        or any(name.startswith(DEFINITIONS) for name in files)
        or "$vnodedef_additive" in _options(_content(files, MOM_CONFIG))
        or any(
            hook.get("enabled") == "true" and "exechost_startup" in sections.events(hook)
            for hook in hooks
        )
    )


def _startup_differs(wanted: Configuration, present: Configuration) -> bool:
    for section in of_kind(wanted | present, *sections.HOOKS):
        was, now = wanted.get(section, {}), present.get(section, {})
        keys = sections.differing(section, was, now)
        may_be_paused = keys == ["enabled"] and any(
            "periodic" in one for one in sections.events(now)
        )
        for hook in [now] if may_be_paused else [was, now]:
            if (
                keys
                and hook.get("enabled") == "true"
                and "exechost_startup" in sections.events(hook)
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
        for key in sections.differing(section, wanted[section], present.get(section, {}))
    }
    if set(vnodes) - present.keys():
        # Restart the MoM so that it reports now. A new vnode is unusable for a minute otherwise.
        reload.stop.add(MOM)
    if changed & defined:
        reload.signal.add(MOM)
    # Unset the CPUs too, which goes back to the MoM's count even without a report.
    reload.released = {
        (section, key)
        for section, key in changed & (defined | {(vnodes[0], CPUS)})
        if key not in ("state", "sharing") and CPUS in wanted[section]
    }
    if MOM in reload.stop | reload.signal and ARCH in wanted[vnodes[0]]:
        # Unset the arch as a signal: it is back once the server has had the MoM's report.
        reload.released.add((vnodes[0], ARCH))
