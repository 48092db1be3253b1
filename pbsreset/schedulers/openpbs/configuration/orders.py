"""Sends one operation to the server, which takes some values only from a file in its home."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pbsreset.schedulers.openpbs.configuration import reading
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.schedulers.pbs_family.server import Server
from pbsreset.toolkit.configuration import kind_of, name_of
from pbsreset.toolkit.worker import Rejected

_CONTENT_TYPES = {"script": "application/x-python", "configuration": "application/x-config"}
# The name has no suffix, so that the server does not check a hook's configuration by its type.
_IMPORTED = "pbsreset_import"
_SET_BUT_OF_NO_USE_TO_THIS_TYPE = 15026


def send(server: Server, operation: Operation) -> None:
    command, section, changes = operation
    kind, values = kind_of(section), {key: value for key, _, value in changes}
    with ExitStack() as stack:
        if command == "import":
            ((key, text),) = values.items()
            stack.enter_context(_holding(reading.hooks_folder() / "tmp" / _IMPORTED, text))
            changes = (
                ("content-type", "=", _CONTENT_TYPES[key]),
                ("content-encoding", "=", "default"),
                ("input-file", "=", _IMPORTED),
            )
        elif command == "set" and "job_sort_formula" in values:
            file = reading.hooks_folder().with_name("sched_formula")
            stack.enter_context(_holding(file, values["job_sort_formula"] + "\n"))
        try:
            server.manage(command, kind, name_of(section), changes)
        except Rejected as rejection:
            if (kind, rejection.code) != ("queue", _SET_BUT_OF_NO_USE_TO_THIS_TYPE):
                raise


@contextmanager
def _holding(file: Path, text: str) -> Iterator[None]:
    try:
        file.write_bytes(text.encode(errors="surrogateescape"))
        yield
    finally:
        file.unlink(missing_ok=True)
