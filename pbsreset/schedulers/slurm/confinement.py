"""Keeps a baseline of another Slurm from leading a private one to that cluster's things."""

from __future__ import annotations

import os
import re

from pbsreset.plugin import Configuration, Mistake
from pbsreset.schedulers.slurm.locations import LOCAL_KEYS
from pbsreset.schedulers.slurm.onhost.conf import COMPANIONS, INCLUDE, Conf, lines_in, pairs_in
from pbsreset.toolkit.configuration import of_kind

HIDE_JOBS = "PrivateData=jobs # in a private Slurm, unless a baseline sets PrivateData\n"
"""Keeps each user's jobs from the others, in a private Slurm that takes jobs from all."""
USE_OWN_DATABASE = "AccountingStorageType=accounting_storage/slurmdbd # a private Slurm's own\n"
SKIP_LOGINS = "JobSubmitPlugins=lua # in a private Slurm, unless a baseline sets JobSubmitPlugins\n"
SUBMIT_SCRIPT = "job_submit.lua"
OWN_LINES = (HIDE_JOBS, SKIP_LOGINS, USE_OWN_DATABASE)
"""An export leaves these out, and an import keeps them."""
_DATABASES = r"AccountingStorage(Type|ExternalHost)|JobCompType|AcctGatherProfileType"
_PATHS = ("jobcomploc", "slurmschedlogfile", "plugstackconfig")
_NODE_HOSTS = ("nodename", "nodehostname", "nodeaddr", "bcastaddr")
_OUTSIDE = "names a file outside its folder"


def check(own: Conf, wanted: Configuration) -> Configuration:
    """`own` is the private Slurm's configuration, whose local lines `wanted` already has."""
    for section in of_kind(wanted, "file"):
        name, values = section.split(" ", 2)[-1], wanted[section]
        if "link" in values or not _is_inside(own, name):
            why = f"a private Slurm cannot have {name}, a link or a file outside its folder"
            raise Mistake(f"{why}; make it a plain file beside slurm.conf", section)
        lines = lines_in(values.get("content", ""))
        keys = {key for line in lines for key, _ in pairs_in(line)}
        for line in lines:
            included = INCLUDE.match(line)
            objection = _OUTSIDE if included and not _is_inside(own, included[1]) else None
            # Do not check the companion files, such as gres.conf, where these keys are harmless.
            if not included and name not in COMPANIONS:
                objection = _objection(own, pairs_in(line), "jobcomploc" in keys)
            if objection:
                why = f"{objection}, so a private Slurm cannot have it; remove or change that line"
                raise Mistake(why, section, "content", line.strip())
    for section in of_kind(wanted, "node"):
        for key, value in wanted[section].items():
            if objection := _objection(own, [(key.lower(), value)], False):
                why = f"a private Slurm cannot have {key}={value}, which {objection}"
                raise Mistake(f"{why}; remove that line", section, key)
    return wanted


def with_own_private_data(wanted: Configuration, main: str) -> Configuration:
    """Drop the lines HIDE_JOBS and SKIP_LOGINS if the baseline sets the same key itself."""
    for own in (HIDE_JOBS, SKIP_LOGINS):
        changed = wanted | {
            main: wanted[main] | {"content": wanted[main]["content"].replace(own, "")}
        }
        texts = (changed[section].get("content", "") for section in of_kind(wanted, "file"))
        keys = {key for text in texts for line in lines_in(text) for key, _ in pairs_in(line)}
        wanted = changed if pairs_in(own)[0][0] in keys else wanted
    return wanted


def with_own_script(wanted: Configuration, present: Configuration, main: str) -> Configuration:
    """Keep the script that SKIP_LOGINS loads, without which slurmctld would not start."""
    script = f"{main.rpartition(' ')[0]} {SUBMIT_SCRIPT}"
    is_needed = SKIP_LOGINS in wanted[main]["content"] and script in present
    return wanted | {script: present[script]} if is_needed else wanted


def _objection(own: Conf, pairs: list[tuple[str, str]], has_job_log: bool) -> str | None:
    here = os.uname().nodename
    local: tuple[str, ...] = (
        here.lower(),
        here.partition(".")[0].lower(),
        "localhost",
        "127.0.0.1",
        "default",
    )
    local += tuple(node.name.lower() for node in own.nodes())
    ports = [own["SlurmdPort"], *(line.get("port") for line in own.node_lines)]
    for key, value in pairs:
        if key in _NODE_HOSTS and value.lower() not in local:
            return "names another node"
        if key == "port" and pairs[0][0] == "nodename" and value not in ports:
            return "names another slurmd's port"
        if re.fullmatch(LOCAL_KEYS, key, re.I) and value != own[key]:
            return "says where or as whom another Slurm runs"
        if key in _PATHS and not _is_inside(own, value):
            return _OUTSIDE
        # Without JobCompLoc, jobcomp/filetxt writes under /var/log.
        stays = value.endswith("/none") or (value == "jobcomp/filetxt" and has_job_log)
        stays = stays or (key == "accountingstoragetype" and value == own[key])
        if re.fullmatch(_DATABASES, key, re.I) and not stays:
            return "sends records of its jobs elsewhere"
    return None


def _is_inside(own: Conf, path: str) -> bool:
    return os.path.normpath(os.path.join(own.folder, path)).startswith(f"{own.folder}/")
