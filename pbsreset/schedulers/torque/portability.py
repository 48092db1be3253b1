"""What a baseline file may leave unsaid, and the mistakes in one that a person has typed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from itertools import product

from pbsreset.plugin import Configuration, Mistake, Portability, hint
from pbsreset.schedulers.pbs_family.private import Access
from pbsreset.schedulers.pbs_family.spelling import Speller
from pbsreset.schedulers.torque.onhost import defaults
from pbsreset.schedulers.torque.onhost.layout import (
    MOM_CONFIG,
    NEEDED_FILES,
    TorqueLayout,
    is_configuration,
)
from pbsreset.schedulers.torque.vocabulary import ATTRIBUTES, OF_QUEUE_TYPE, RESOURCES
from pbsreset.toolkit import machine
from pbsreset.toolkit.configuration import hosts_of, kind_of, name_of, of_kind

# What a new server has by itself, and scheduling, without which no job would run.
_SERVER = {
    **dict.fromkeys(["scheduling", "poll_jobs", "down_on_error", "mom_job_sync"], "True"),
    **dict.fromkeys(["moab_array_compatible", "note_append_on_error"], "True"),
    **dict.fromkeys(["tcp_timeout", "job_stat_rate", "keep_completed"], "300"),
    **dict.fromkeys(["timeout_for_job_delete", "timeout_for_job_requeue"], "120"),
} | {"log_events": "2047", "mail_from": "adm", "node_check_rate": "150", "nppcu": "1"}
_PORTS = {"mom_service_port": "15002", "mom_manager_port": "15003"}
_ALWAYS_SET = {"server": ["node_check_rate"], "node": ["np", *_PORTS], "file": ["mode", "owner"]}
# The server shows nothing for these.
_UNSHOWN = [("gpus", "0"), ("state", "free")]
# A host keeps its server's address, which a private Torque changes.
_LOCAL_LINES = {
    "server_name": "",
    "pbs_environment": "PBS_DEFAULT=",
    MOM_CONFIG: r"(?i)\s*\$pbsserver",
}
_USUAL_FILES = [*NEEDED_FILES, "torque.cfg", MOM_CONFIG, "mom_priv/prologue", "mom_priv/epilogue"]


def portability(layout: TorqueLayout, here: str, present: Configuration) -> Portability:
    node = {"np": "1"} | _PORTS | layout.mom_ports()
    access = Access.of(layout.home)
    with_access = access.enforced if access else dict
    installed = {"server": with_access(_SERVER)}

    def check(typed: Configuration) -> Configuration:
        wanted = _checked(typed, present)
        return wanted | {"server": with_access(wanted["server"])}

    for section in of_kind(present, "node"):
        installed[section] = node | {k: v for k, v in present[section].items() if k in _PORTS}
    blank = {"mode": "0644", "owner": f"{os.geteuid()}:{os.getegid()}"}
    for name, text in {"server_name": "", **defaults.scheduler_files(layout)}.items():
        installed[f"file {here} {name}"] = blank | {"content": text}
    return Portability(
        installed,
        lambda section: node if kind_of(section) == "node" else {},
        _LOCAL_LINES,
        kinds=tuple(ATTRIBUTES),
        check=check,
    )


def _checked(typed: Configuration, present: Configuration) -> Configuration:
    if "server" not in typed:
        raise Mistake("[server] cannot be removed", "server")
    wanted = typed | _needed_files(typed, present)
    for section in typed:
        if section not in present:
            _check_name(section)
        for key in _ALWAYS_SET.get(kind_of(section), []):
            if key not in typed[section]:
                raise Mistake(f"{key} always has a value; set it instead", section, key)
        if kind_of(section) in ATTRIBUTES:
            wanted[section] = dict(_spelled(section, typed[section], present.get(section, {})))
    for section in of_kind(wanted, "queue"):
        _check_queue(section, wanted[section])
    queues = list(map(name_of, of_kind(wanted, "queue")))
    if (queue := wanted["server"].get("default_queue")) and queue not in queues:
        meant = hint(queue, queues) or f"; add [queue {queue:.60}]"
        raise Mistake(f"there is no queue {queue:.60}{meant}", "server", "default_queue")
    return wanted


def _needed_files(typed: Configuration, present: Configuration) -> Configuration:
    """As they are now, where the file gives them no text besides the host's own lines."""
    found = {}
    for host, name in product(hosts_of(typed), NEEDED_FILES):
        section = f"file {host} {name}"
        lines = typed.get(section, {}).get("content", "").splitlines()
        if section in present and all(re.match(_LOCAL_LINES[name], line) for line in lines):
            record = typed.get(section, present[section])
            found[section] = record | {"content": present[section]["content"]}
    return found


def _check_name(section: str) -> None:
    kind, name = kind_of(section), name_of(section)
    if kind == "server":
        raise Mistake("write [server], with no name", section)
    if kind == "queue" and not re.fullmatch(r"[A-Za-z][\w.-]{0,14}", name, re.ASCII):
        raise Mistake(f"a queue needs a name of up to 15 characters, not {name!r:.60}", section)
    if kind == "node" and not (re.fullmatch(r"\w[\w.-]*", name) and machine.addresses(name)):
        raise Mistake(f"{name!r:.60} is no host with an address; write {{{{host}}}}", section)
    if kind == "file" and not is_configuration(path := section.split(" ", 2)[2]):
        raise Mistake(f"a baseline does not record {path:.80}{hint(path, _USUAL_FILES)}", section)


def _spelled(
    section: str, values: dict[str, str], shown: dict[str, str]
) -> Iterator[tuple[str, str]]:
    for typed, value in values.items():
        # Trust what the server itself shows: another release may have other attributes.
        if shown.get(typed) == value:
            yield typed, value
            continue
        try:
            key, speller = _attribute(kind_of(section), typed)
        except ValueError as error:
            raise Mistake(str(error), section, typed) from None
        try:
            value = speller(value)
        except ValueError as error:
            raise Mistake(f"{key} cannot be {value!r:.60}; {error}", section, typed) from None
        if not value or "\0" in value:
            raise Mistake(f"{key} needs a value; or write: unset {key}", section, typed)
        if (key, value) not in _UNSHOWN:
            yield key, value


def _attribute(kind: str, typed: str) -> tuple[str, Speller]:
    name, dot, part = typed.partition(".")
    name = _known(name, ATTRIBUTES[kind], f"a baseline's {kind} has no attribute")
    has_parts = name.startswith(("resources_", "req_information_"))
    if has_parts != bool(dot):
        raise ValueError(f"write {name}{'.RESOURCE' if has_parts else ''} = VALUE")
    if not name.startswith("resources_"):
        return name + dot + part, ATTRIBUTES[kind][name]
    resource = _known(part, RESOURCES, "Torque has no resource")
    return f"{name}.{resource}", RESOURCES[resource]


def _known(word: str, known: Iterable[str], complaint: str) -> str:
    for one in known:
        if one.lower() == word.lower():
            return one
    raise ValueError(f"{complaint} {word:.60}{hint(word, known)}")


def _check_queue(section: str, values: dict[str, str]) -> None:
    kind, is_enabled = values.get("queue_type"), values.get("enabled") == "True"
    if is_enabled and not kind:
        raise Mistake("an enabled queue needs queue_type = Execution, or Route", section)
    for other, attributes in OF_QUEUE_TYPE.items():
        for key in values:
            if kind not in (None, other) and key.partition(".")[0] in attributes:
                raise Mistake(f"{key} needs queue_type = {other}", section, key)
