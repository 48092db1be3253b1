"""Finds PTL, and says how to run its programs with this Python."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from pbsreset.errors import Refused
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit import installed

_NEEDED = ("nose", "bs4", "pexpect", "defusedxml", "pkg_resources")


class Ptl:
    def __init__(self) -> None:
        self._pbs = _pbs_exec()
        # `make install` puts PTL beside PBS.
        path = f"{os.environ.get('PATH', os.defpath)}:{self._pbs.parent}/ptl/bin"
        if not (benchpress := shutil.which("pbs_benchpress", path=path)):
            raise Refused(
                f"pbs_benchpress is neither on PATH nor in {self._pbs.parent}/ptl/bin; "
                "configure OpenPBS with --enable-ptl, and make install"
            )
        self._bin = Path(benchpress).resolve().parent
        if missing := [name for name in _NEEDED if not find_spec(name)]:
            raise Refused(f"PTL needs {', '.join(missing)}; pip install 'pbsreset[ptl]'")
        if not shutil.which("sudo"):
            raise Refused("PTL needs sudo, even as root; install it")

    def command(self, program: str, *words: str) -> list[str]:
        return [sys.executable, str(self._bin / program), *words]

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """This Python comes first, since the programs that tests start ask for any python3."""
        programs = [Path(sys.executable).parent, self._pbs / "bin", self._bin]
        # PTL is plain Python, so its folder serves whichever version it was installed for.
        libraries = sorted(self._bin.parent.glob("lib*/python*/site-packages"))
        libraries += self._pbs.glob("lib*/python/altair")
        paths = {
            "PATH": [*programs, given.get("PATH"), self._pbs / "sbin", "/usr/sbin", "/sbin"],
            "PYTHONPATH": [given.get("PYTHONPATH"), *libraries],
        }
        joined = {name: ":".join(str(one) for one in paths[name] if one) for name in paths}
        return {**given, **joined}


def _pbs_exec() -> Path:
    named = [os.environ.get("PBS_EXEC", "")]
    with suppress(OSError):
        named.append(conf.load().exec_dir)
    return installed.prefix_of("OpenPBS", "sbin/pbs_server.bin", named, ["/opt/pbs"])
