"""The server's configuration: any attribute may be set on any kind of object."""

import os
from contextlib import suppress

from pbsreset.standin.datastore import Tables
from pbsreset.standin.layout import BUILT_IN_RESOURCES, EXEC, HOME, HOST, SERVER
from pbsreset.standin.library import Attributes, Change

_HOOK = {"enabled": "true", "event": '""', "user": "pbsadmin", "alarm": "30", "order": "1"}
DEFAULTS: dict[str, Attributes] = {
    "server": {
        "scheduling": "True",
        "log_events": "511",
        "mailer": f"{EXEC}/sbin/sendmail",
        "mail_from": "adm",
        "scheduler_iteration": "600",
    },
    "queue": {},
    "node": {"Mom": HOST, "Port": "15002", "state": "free", "resources_available.ncpus": "4"},
    "sched": {"scheduling": "False", "scheduler_iteration": "600", "log_events": "767"},
    "resource": {"type": "string"},
    "hook": {"type": "site", **_HOOK},
    "pbshook": {"type": "pbs", **_HOOK},
}
"""What a new object has, and what `unset` returns to."""

_UNKNOWN = {
    "queue": (15018, "Unknown queue"),
    "node": (15062, "Unknown node "),
    "sched": (15213, "Unknown Scheduler"),
    "resource": (15035, "Unknown resource"),
    "reservation": (15084, "Unknown Reservation Id"),
    "job": (15001, "Unknown Job Id"),
}
_TAKEN = {"queue": 15025, "node": 15066, "sched": 15211, "resource": 15055}
_HOOK_ERROR = 15136
# These two share one scheduling switch.
_TWINS = [("server", ""), ("sched", "default")]
_HOOK_FILES = {"application/x-python": "PY", "application/x-config": "CF"}
_HOOKS = HOME / "server_priv" / "hooks"


def unknown(kind: str) -> OSError:
    return OSError(*_UNKNOWN.get(kind, (_HOOK_ERROR, "hook not found")))


def manage(tables: Tables, command: str, kind: str, name: str, changes: list[Change]) -> None:
    name = "" if kind == "server" else name or "default"
    if command == "create" and name in tables[kind]:
        raise OSError(_TAKEN.get(kind, _HOOK_ERROR), f"{kind} already exists")
    if command != "create" and name not in tables[kind]:
        raise unknown(kind)
    if command == "import":
        given = {key: value for key, _, value in changes}
        text = (_HOOKS / "tmp" / os.path.basename(given["input-file"])).read_bytes()
        (_HOOKS / f"{name}.{_HOOK_FILES[given['content-type']]}").write_bytes(text)
    elif command == "delete":
        _delete(tables, kind, name)
    else:
        row = dict(tables[kind].get(name, DEFAULTS[kind]))
        for change in changes:
            _change(tables, kind, row, change, unset=command == "unset")
        tables.put(kind, name, row)
        for other, twin in _TWINS if (kind, name) in _TWINS else ():
            if twin in tables[other]:
                tables.put(other, twin, tables[other][twin] | {"scheduling": row["scheduling"]})
    if kind == "resource":
        lines = [
            " ".join([resource, *map("=".join, row.items())]) + "\n"
            for resource, row in tables[kind].items()
            if resource not in BUILT_IN_RESOURCES
        ]
        (HOME / "server_priv" / "resourcedef").write_text("".join(lines))


def _change(tables: Tables, kind: str, row: Attributes, change: Change, unset: bool) -> None:
    key, operator, value = change
    if "." in key and key.partition(".")[2] not in tables["resource"]:
        raise OSError(15035, f"Unknown resource {key}")
    if key == "default_queue" and not unset and value not in tables["queue"]:
        raise unknown("queue")
    if unset:
        for held in [held for held in row if key in (held, held.partition(".")[0])]:
            del row[held]
        row.update({held: default for held, default in DEFAULTS[kind].items() if held not in row})
        return
    if operator != "=":
        given = value.split(",")
        kept = [item for item in row.get(key, "").split(",") if item not in (*given, "", '""')]
        value = ",".join(kept + given if operator == "+=" else kept)
    elif value.lower() in ("true", "false") and "." not in key and key != "comment":
        value = value.lower() if kind.endswith("hook") else value.title()
    elif key == "queue_type":
        value = "Route" if value.lower().startswith("r") else "Execution"
    row[key] = value or DEFAULTS[kind].get(key, "")
    if not row[key]:
        del row[key]


def _delete(tables: Tables, kind: str, name: str) -> None:
    jobs = [job for job in tables["job"].values() if job["job_state"] not in "FX"]
    used = {
        "queue": {job["queue"] for job in jobs},
        "node": {job.get("exec_host", "").partition("/")[0] for job in jobs},
    }
    if name in used.get(kind, ()) or (kind, name) in _TWINS:
        raise OSError(15027, "Cannot delete busy object")
    tables.put(kind, name, None)
    if kind == "resource":
        for holder in ("server", "queue", "node"):
            for held, row in list(tables[holder].items()):
                kept = {key: row[key] for key in row if key.partition(".")[2] != name}
                tables.put(holder, held, kept)
    for suffix in _HOOK_FILES.values() if kind == "hook" else ():
        with suppress(FileNotFoundError):
            (_HOOKS / f"{name}.{suffix}").unlink()


def new_id(tables: Tables, pattern: str) -> str:
    """Jobs and reservations share one counter, which starts again in a new home."""
    number = int(tables["counter"].get("", {}).get("next", 0))
    tables.put("counter", "", {"next": str(number + 1)})
    return f"{pattern % number}.{SERVER}"
