"""Which parts of a configuration not every user may read.

No report or message shows a line of these, and an export that holds one is for its owner alone.
"""

from __future__ import annotations

import stat
from collections.abc import Collection

from pbsreset.plugin.model import Configuration
from pbsreset.toolkit.configuration import TEXT_KEYS, kind_of, of_kind


def closed_files(configuration: Configuration) -> set[str]:
    """The sections of the files that a recorded mode, their own or a folder's, keeps private."""
    files = of_kind(configuration, "file")
    closed = {
        section
        for section in files
        if "mode" in configuration[section]
        and not int(configuration[section]["mode"], 8)
        & (stat.S_IXOTH if section.endswith("/") else stat.S_IROTH)
    }
    folders = tuple(section for section in closed if section.endswith("/"))
    return closed | {section for section in files if section.startswith(folders)}


def is_secret(section: str, key: str, closed: Collection[str]) -> bool:
    """Whether a value is the text of a `closed` file, or of an object such as a hook.

    A server gives a hook's script and configuration only to root.
    """
    return key in TEXT_KEYS and (kind_of(section) != "file" or section in closed)


def with_closed_modes(configuration: Configuration, sections: Collection[str]) -> Configuration:
    """Give each of these files a mode that keeps it private in any folder."""
    closed, result = closed_files(configuration), dict(configuration)
    for section in sections:
        if section not in closed and (mode := configuration[section].get("mode")):
            result[section] = result[section] | {"mode": f"{int(mode, 8) & ~stat.S_IRWXO:04o}"}
    return result
