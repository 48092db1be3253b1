"""What of a pool's configuration follows its host, and the checks of an imported one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import partial

from pbsreset.plugin import Configuration, Mistake, Portability, hint
from pbsreset.schedulers.htcondor.onhost.config import Config
from pbsreset.schedulers.htcondor.onhost.layout import MAIN_FILE
from pbsreset.toolkit.configuration import kind_of, name_of, of_kind

WITH_RUNTIME_SETTINGS = ("master", "collector", "negotiator", "schedd", "startd")
SCHEDD, DISABLED_USERS, DRAINING = "schedd", "disabled_users", "draining"
"""A section and its key, and the key of a node's section."""
KINDS = ("submitter", "runtime", "node", SCHEDD)
# The settings that lead to a daemon or a pool. Checked against HTCondor's param_info.in.
_ADDRESS = (
    r"(\w+\.)*(\w+_HOST|COLLECTOR_HOST_\w+|\w+_(ADDRESS|IP_ADDR|ADDRESS_FILE|DAEMON_AD_FILE)"
    r"|(FULL_|NETWORK_)?HOSTNAME|HOST_ALIAS|DEFAULT_DOMAIN_NAME|(UID|FILESYSTEM|TRUST)_DOMAIN"
    r"|(PRIVATE_)?NETWORK_(INTERFACE|NAME)|(MASTER|COLLECTOR|NEGOTIATOR|SCHEDD|STARTD)_NAME"
    r"|\w+_PORT|(IN_|OUT_)?(LOW|HIGH)PORT|DAEMON_SOCKET_DIR|FLOCK_(TO|FROM|\w+_HOSTS)"
    r"|(HAD|REPLICATION|MASTER_HA)_LIST|\w*HA_\w*LOCK_URL|JOB_ROUTER_SCHEDD\d_\w+"
    r"|JOB_QUEUE_LOG|ACCOUNTANT_DATABASE_FILE)"
)
# The settings that an import leaves alone: the addresses above, paths, and access rules.
_LOCAL_SETTING = (
    rf"({_ADDRESS}|(\w+\.)*(RELEASE_DIR|S?BIN|LIB|LIBEXEC|LOCAL_DIR|LOG|SPOOL|EXECUTE|LOCK|RUN"
    r"|\w+_CONFIG_(FILE|DIR)|CONDOR_IDS|BIND_ALL_INTERFACES|SCHEDD_CLUSTER_INITIAL_VALUE"
    r"|(ALLOW|DENY|SEC)_\w+))\s*@?=|use\s+security\s*:"
    r"|[^#\n]*\bPBSRESET_(OWNER|CONFIG)\b"
)
# An `if` block with a local setting is local as a whole, since the setting needs its condition.
_LOCAL_LINES = rf"(?i)\s*(if\b(?s:.*)\n[ \t]*)?({_LOCAL_SETTING})"
_CONTINUED_LINE = re.compile(r"[ \t]*#.*\n?|(?:.*\\[ \t\r]*\n)*.*\n?")
_BLOCK = re.compile(r"\s*[\w.]+\s*@=\s*(\w*)\s*")
# A lenient syntax check. Errors that only HTCondor can find fail the reset, which rolls back.
_STATEMENT = re.compile(r"\s*($|[#\[]|(if|elif|else|endif)\b|[^=:]+[=:])", re.IGNORECASE)
_NUMBERS = {"factor": r"\d+(\.\d+)?", "ceiling": r"-1|\d{1,9}", "floor": r"\d{1,9}"}


def portability(config: Config, present: Configuration) -> Portability:
    installed = {key: present[key] for key in of_kind(present, "file") if key.endswith("/")}

    def is_only_included(section: str) -> bool:
        _, host, name = section.split(" ", 2)
        is_local_file = os.path.join(config["CONFIG_ROOT"], name) in config.words(
            "LOCAL_CONFIG_FILE"
        )
        return not (is_local_file or f"file {host} {os.path.dirname(name) or '.'}/" in installed)

    return Portability(
        installed=installed,
        local_lines={".*": _LOCAL_LINES},
        kinds=KINDS,
        check=partial(_check, config, present),
        logical_lines=_logical_lines,
        main_file=MAIN_FILE,
        is_only_included=is_only_included,
    )


def _statements(text: str) -> Iterator[str]:
    """A line comes with those that continue it, and `NAME @=tag` with all up to `@tag`."""
    lines = filter(None, _CONTINUED_LINE.findall(text))
    for line in lines:
        parts = [line]
        if block := _BLOCK.fullmatch(line):
            for part in lines:
                parts.append(part)
                if part.strip() == f"@{block[1]}":
                    break
        yield "".join(parts)


def _logical_lines(text: str) -> list[str]:
    """The statements, with all from `if` to `endif` as one."""
    groups, depth = list[list[str]](), 0
    for statement in _statements(text):
        if depth <= 0:
            groups.append([])
        groups[-1].append(statement)
        if keyword := re.match(r"(?i)\s*(end)?if\b(?!\s*=)", statement):
            depth += -1 if keyword[1] else 1
    return list(map("".join, groups))


def _check(config: Config, present: Configuration, typed: Configuration) -> Configuration:
    wanted = Configuration()
    for section, values in typed.items():
        if kind_of(section) == "file":
            if values != present.get(section):
                _check_file(config, section, values.get("content", ""), section in present)
            wanted[section] = _without_foreign_addresses(values, present)
        elif kind_of(section) == "submitter":
            wanted[section] = _priorities(section, values)
        elif kind_of(section) == "node":
            wanted[section] = _only_value(section, values, DRAINING, "true|false", "true or false")
        elif kind_of(section) == SCHEDD:
            names = r'([^\s@"\\\0]+@[^\s"\\\0]+(\s+|$))*'
            wanted[SCHEDD] = _only_value(section, values, DISABLED_USERS, names, "USER@DOMAIN ...")
        elif settings := _runtime_settings(section, values):
            own = present.get(section.lower(), {})
            settings = {key: settings[key] for key in settings if not re.fullmatch(_ADDRESS, key)}
            settings |= {key: own[key] for key in own if re.fullmatch(_ADDRESS, key)}
            if settings:
                wanted.setdefault(section.lower(), {}).update(settings)
    return wanted


def _without_foreign_addresses(values: dict[str, str], present: Configuration) -> dict[str, str]:
    """A file that has no local lines here would otherwise take those of the import."""
    if "content" not in values:
        return values
    texts = (present[section].get("content", "") for section in of_kind(present, "file"))
    own = {statement.strip() for text in texts for statement in _statements(text)}
    kept = [
        statement
        for statement in _statements(values["content"])
        if statement.strip() in own or not re.match(rf"(?i)\s*{_ADDRESS}\s*@?=", statement)
    ]
    return values | {"content": "".join(kept)}


def _check_file(config: Config, section: str, text: str, is_present: bool) -> None:
    name = section.split(" ", 2)[2]
    folders = [*config.words("LOCAL_CONFIG_DIR"), config["PERSISTENT_CONFIG_DIR"]]
    is_read = os.path.dirname(name) in folders or name in config.words("LOCAL_CONFIG_FILE")
    if os.path.isabs(name) and not (is_present or is_read):
        raise Mistake(f"this pool does not read {name}", section)
    for statement in _statements(text):
        first, _, last = statement.strip().partition("\n")
        block = _BLOCK.fullmatch(first)
        if block and last.rpartition("\n")[2].strip() != f"@{block[1]}":
            raise Mistake(f"needs a line @{block[1]} to end it", section, "content", first)
        if not _STATEMENT.match(statement):
            raise Mistake(f"in {name} is not NAME = VALUE", section, "content", first)


def _only_value(
    section: str, values: dict[str, str], key: str, pattern: str, form: str
) -> dict[str, str]:
    if list(map(str.lower, values)) != [key]:
        raise Mistake(f"[{section}] needs {key}, and has no other key", section)
    ((typed, value),) = values.items()
    if not re.fullmatch(pattern, value, re.IGNORECASE):
        raise Mistake(f"{key} needs {form}", section, typed)
    return {key: value.lower() if key == DRAINING else value}


def _priorities(section: str, values: dict[str, str]) -> dict[str, str]:
    if not re.fullmatch(r"\S+@\S+", name_of(section)):
        raise Mistake("write [submitter USER@DOMAIN]", section)
    spelled = {}
    for typed, value in values.items():
        key = typed.lower()
        if key not in _NUMBERS:
            raise Mistake(f"a submitter has only {', '.join(_NUMBERS)}", section, typed)
        if not re.fullmatch(_NUMBERS[key], value):
            raise Mistake(f"{key} needs a {'whole ' * (key != 'factor')}number", section, typed)
        if key == "factor" and float(value) < 1:
            raise Mistake("factor needs to be at least 1", section, typed)
        spelled[key] = str(float(value) if key == "factor" else int(value))
    return spelled


def _runtime_settings(section: str, values: dict[str, str]) -> dict[str, str]:
    daemon = name_of(section).lower()
    if daemon not in WITH_RUNTIME_SETTINGS:
        meant = hint(daemon, WITH_RUNTIME_SETTINGS) or f": {', '.join(WITH_RUNTIME_SETTINGS)}"
        raise Mistake(f"[runtime NAME] needs the name of a daemon{meant}", section)
    for key in values:
        if not re.fullmatch(r"[\w.]+", key):
            raise Mistake(f"{key!r:.60} is no name of a setting", section, key)
    return {key.upper(): value.strip() for key, value in values.items()}
