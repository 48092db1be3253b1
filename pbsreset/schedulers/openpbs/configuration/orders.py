"""Sends one operation to the server, which takes some values only from a file in its home."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pbsreset.schedulers.openpbs.configuration import reading, sections
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.schedulers.openpbs.connection import Rejected
from pbsreset.schedulers.openpbs.server import Server

_CONTENT_TYPES = {"script": "application/x-python", "configuration": "application/x-config"}
# With no suffix to go by, the server takes a hook's configuration as it is.
_IMPORTED = "pbsreset_import"
_SET_BUT_OF_NO_USE_TO_THIS_TYPE = 15026


def send(server: Server, operation: Operation) -> None:
    command, section, changes = operation
    kind, values = sections.kind_of(section), {key: value for key, _, value in changes}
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
            server.manage(command, kind, sections.name_of(section), changes)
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
