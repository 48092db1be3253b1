"""Finds the other MoMs that this host runs for our server, each with its own home and ports.

PTL makes them, with a copy of pbs.conf beside the first. Any other is known while it runs.
"""

import os
from contextlib import suppress
from typing import Dict, Iterable, List, Optional

from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.onhost.conf import Conf
from pbsreset.toolkit.onhost import files, paths, private_tags, processes
from pbsreset.toolkit.onhost.census import lock_holder
from pbsreset.toolkit.onhost.processes import Process

PREFIX = "pbs_mom "
"""Its home follows in the daemon's name."""
_STANDARD_CONF = "/etc/pbs.conf"


def find(ours: Conf, everyone: Iterable[Process]) -> Dict[str, Conf]:
    """The settings of each, by its home."""
    beside = files.matching(os.path.dirname(ours.path), ["pbs*.conf*"])
    found = [_load(ours, {"PBS_CONF_FILE": path}) for path in beside if path != ours.path]
    found += [of_process(ours, one) for one in everyone if one.name == "pbs_mom"]
    return {settings.mom_home: settings for settings in found if settings}


def of_process(ours: Conf, mom: Process) -> Optional[Conf]:
    place = processes.link(mom.pid, "cwd") or ""
    home, folder = os.path.split(place)
    if folder != "mom_priv" or home == ours.mom_home or processes.in_container(mom.pid):
        return None
    if processes.owner(mom.pid) not in (0, os.geteuid()):
        return None
    entries = os.fsdecode(processes.raw_environment(mom.pid)).split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return with_environment(ours, home, environment)


def with_environment(ours: Conf, home: str, environment: Dict[str, str]) -> Optional[Conf]:
    """The settings of a MoM that works in this home, if it serves our server."""
    path = environment.get("PBS_CONF_FILE") or _STANDARD_CONF
    path = os.path.join(environment.get("PWD", "/"), path)
    if private_tags.tag_of(ours.home) and os.path.realpath(path) == os.path.realpath(
        _STANDARD_CONF
    ):
        # Ignore the machine's MoM. It may look like the private server's, whose pbs.conf may be
        # mounted over the one that this MoM has read.
        return None
    return _load(ours, {**environment, "PBS_CONF_FILE": path, "PBS_MOM_HOME": home})


def homes(ours: Conf, everyone: Iterable[Process]) -> List[str]:
    """Of our own MoM, and then of the others."""
    return [ours.mom_home, *sorted(find(ours, everyone))]


def is_running(home: str) -> bool:
    return lock_holder(f"{home}/mom_priv/mom.lock") is not None


def port(settings: Conf) -> str:
    return settings.values.get("PBS_MOM_SERVICE_PORT", "15002")


def _load(ours: Conf, environment: Dict[str, str]) -> Optional[Conf]:
    path = environment["PBS_CONF_FILE"]
    with suppress(OSError):
        # Root starts a MoM from this file, so it must not be another user's.
        if paths.is_ours(os.stat(path).st_uid):
            theirs = conf.parse(path, files.text(path), environment)
            if _server(theirs) == _server(ours) and _has_own_home(theirs, ours):
                return theirs
    return None


def _has_own_home(theirs: Conf, ours: Conf) -> bool:
    # A home with a datastore is a whole other installation's, whatever server it names.
    is_whole = theirs.home != ours.home and os.path.isdir(f"{theirs.home}/datastore")
    is_a_moms = os.path.isdir(f"{theirs.mom_home}/mom_priv")
    return is_a_moms and theirs.mom_home != ours.mom_home and not is_whole


def _server(settings: Conf) -> str:
    """Its short name and its port."""
    named_port = settings.values["PBS_SERVER"].partition(":")[2]
    port = named_port or settings.values.get("PBS_BATCH_SERVICE_PORT", "15001")
    return f"{settings.server_host.partition('.')[0].lower()}:{port}"
