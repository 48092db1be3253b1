"""Starts a private scheduler's daemons with the library that shortens their pauses.

The library is in the private scheduler's folder, unless that is to run at its stock speed. So
a repair finds it too, and no other installation has one.
"""

import os
import re
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.toolkit.onhost import files, paths, private_tags
from pbsreset.toolkit.onhost.layout import Startup

FILE = "short-pauses.so"


def library_for(conf_file: str, is_standard: bool = False) -> Optional[str]:
    """For the installation with this file. On an isolated host the standard one is private too."""
    above = re.match(f".*/{private_tags.PREFIX}[0-9a-f]{{8}}(?=/)", conf_file)
    folder = above.group() if above else is_standard and files.text(private_tags.ISOLATION_MARKER)
    with suppress(OSError):
        if folder and paths.is_ours(os.lstat(f"{folder}/{FILE}").st_uid):
            return f"{folder}/{FILE}"
    return None


def prefix(library: Optional[str], before: Optional[Startup]) -> List[str]:
    """What to put before a daemon's command, unless it gets its earlier environment again."""
    is_new = before is None or before.environment is None
    return ["/usr/bin/env", f"LD_PRELOAD={library}"] if library and is_new else []


def will_have(library: Optional[str], before: Optional[Startup]) -> bool:
    """A daemon that somebody has started without the library is restarted without it."""
    earlier = ((before and before.environment) or {}).get("LD_PRELOAD", "")
    return bool(prefix(library, before) or (library and library in earlier))


def without_library(environment: Dict[str, str]) -> Dict[str, str]:
    """For a daemon that gets another's environment. `prefix` gives it the library if it is due."""
    is_ours = environment.get("LD_PRELOAD", "").endswith(f"/{FILE}")
    return {
        name: one for name, one in environment.items() if not (is_ours and name == "LD_PRELOAD")
    }
