"""What all programs know, and where the files are, seen from ROOT/exec/lib/pbsreset/standin.

Neither pbs.conf nor the environment is read, so no program can be pointed at a real installation.
"""

import os
import time
from pathlib import Path

ROOT = Path(os.path.normpath(f"{__file__}/../../../../.."))
EXEC, HOME, TMPDIR = ROOT / "exec", ROOT / "home", ROOT / "tmp"
SERVER = ROOT.name.removeprefix("pbsreset-")
HOST = os.uname().nodename.partition(".")[0]
VERSION = "23.06.06"
TICK_SECONDS = 0.03
BUILT_IN_RESOURCES = {"ncpus": "long", "mem": "size", "walltime": "long"}
BUILT_IN_RESOURCES |= dict.fromkeys(["arch", "host", "vnode"], "string")


def log(folder: str, text: str) -> None:
    with open(HOME / folder / time.strftime("%Y%m%d"), "a", errors="surrogateescape") as file:
        file.write(f"{time.strftime('%m/%d/%Y %H:%M:%S')};{text}\n")
