"""The server's tables, kept as a journal of rows, and the programs that pass for PostgreSQL's."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from pbsreset.standin import daemons
from pbsreset.standin.layout import EXEC, HOME
from pbsreset.standin.library import Attributes


class Tables(defaultdict[str, dict[str, Attributes]]):
    def __init__(self, folder: Path = HOME / "datastore") -> None:
        super().__init__(dict)
        self._file = folder / "journal"
        # What follows the last newline is a row that a kill cut short.
        for line in self._file.read_text().split("\n")[:-1]:
            self._apply(*json.loads(line))

    def _apply(self, table: str, name: str, row: Attributes | None) -> None:
        if row is None:
            self[table].pop(name, None)
        else:
            self[table][name] = row

    def put(self, table: str, name: str, row: Attributes | None) -> None:
        """None deletes."""
        self._apply(table, name, row)
        with open(self._file, "a") as journal:
            journal.write(json.dumps([table, name, row]) + "\n")

    def compact(self) -> None:
        rows = ([table, name, row] for table in self for name, row in self[table].items())
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows))
        draft.replace(self._file)

    @property
    def server(self) -> Attributes:
        return self["server"][""]


def start() -> None:
    def prepare() -> Callable[[], None]:
        command = [f"{EXEC}/pgsql/postgres", "-D", f"{HOME}/datastore"]
        Path("postmaster.opts").write_text(shlex.join(command) + "\n")
        return daemons.idle

    if not daemons.pid_of("postgres"):
        daemons.start("postgres", prepare)


def postgres(words: list[str]) -> None:
    """With --single, it does as much of the SQL on stdin as emptying a cold copy takes."""
    if "--single" not in words:
        sys.exit("postgres: the stand-in's datastore is started by its server")
    tables, orders = Tables(Path(words[words.index("-D") + 1])), sys.stdin.read()
    if "DELETE FROM pbs.queue" in orders:
        for reservation in tables["resv"].values():
            tables.put("queue", reservation["queue"], None)
    for table in re.findall(r"pbs\.(\w+)", orders.partition("TRUNCATE")[2]):
        tables[table].clear()
    tables.compact()


def pg_resetwal(words: list[str]) -> None:
    Tables(Path(words[-1])).compact()
