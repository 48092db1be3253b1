"""Gives one host a baseline's configuration files, or else leaves it those that it had."""

import os
from typing import Dict, List, Optional

from pbsreset.schedulers.htcondor.onhost.config import DUMP, Config, ask
from pbsreset.schedulers.htcondor.onhost.layout import CondorLayout
from pbsreset.toolkit.onhost import file_records
from pbsreset.toolkit.onhost.file_records import Record


def replace(layout: CondorLayout, wanted: Dict[str, Record]) -> List[str]:
    """The names of those that were written or removed."""
    earlier: Dict[str, Optional[Record]] = {}

    def put(name: str, record: Optional[Record]) -> None:
        path = layout.path_of(name)
        present = file_records.read({name: path}).get(name)
        if present != record:
            earlier.setdefault(name, present)
            file_records.write(path, record)

    try:
        # Sorted by name, a folder comes before its files.
        for name in sorted(wanted):
            put(name, wanted[name])
        added, tried = set(_removable(layout, wanted)), set(wanted)
        while added - tried:
            for name in added:
                put(name, None)
            added, tried = set(_removable(layout, wanted)), tried | added
    except OSError:
        # Go back within this call: no later one could find the files of a broken configuration.
        for name in sorted(earlier, reverse=True):
            file_records.write(layout.path_of(name), earlier[name])
        raise
    return sorted(earlier)


def _removable(layout: CondorLayout, wanted: Dict[str, Record]) -> List[str]:
    """Files that were added to the baseline's folders, or else one that it names as a local file.

    Leave a file that was merely included from elsewhere: it may be somebody's only copy.
    """
    layout.config = Config(ask(layout.environment, *DUMP))
    folders = {os.path.normpath(layout.path_of(name)) for name in wanted if name.endswith("/")}
    added = [name for name in layout.configuration_files() if name not in wanted]
    added = [name for name in added if not name.endswith("/")]
    in_folders = [name for name in added if os.path.dirname(layout.path_of(name)) in folders]
    if in_folders or "_CONDOR_LOCAL_CONFIG_FILE" in map(str.upper, layout.environment):
        return in_folders
    # Take only the first that is read: a later one may have been named by another added file.
    local = layout.config.words("LOCAL_CONFIG_FILE")
    return [name for name in added[:1] if layout.path_of(name) in local]
