"""Finds Torque's programs. PBS has others of the same names, so none runs until it is known."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pbsreset.plugin import Refused, SchedulerContext
from pbsreset.schedulers.torque.onhost.layout import LAUNCHERS, is_torques

_USUAL_FOLDERS = ["/usr/local/bin", "/usr/bin", "/opt/torque/bin"]
_LIBRARY = "libtorque.so.2"


@dataclass(frozen=True)
class Programs:
    home: str
    prefix: Path
    version: str
    servers: list[str]
    """HOST or HOST:PORT. More than one make a failover pair."""

    @property
    def server_host(self) -> str:
        return self.servers[0].partition(":")[0]

    @property
    def library(self) -> str:
        """Its path beside the programs, or else its bare name for the loader to look up."""
        beside = [self.prefix / folder / _LIBRARY for folder in ("lib64", "lib")]
        return next((str(path) for path in beside if path.exists()), _LIBRARY)

    @property
    def environment(self) -> dict[str, str]:
        """Overrides the caller's PBS_DEFAULT, which must not steer a reset to another server."""
        return {"PBS_DEFAULT": ",".join(self.servers)}

    def program(self, name: str) -> str:
        """NAME is relative to the prefix, as in bin/qsub."""
        if not is_torques(str(self.prefix / name)):
            raise OSError(f"{self.prefix / name} is missing or is not Torque's")
        launcher = Path(self.home + LAUNCHERS, Path(name).name)
        return str(launcher if launcher.exists() else self.prefix / name)


def parse_server_name(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text.removeprefix("\ufeff"))


def _is_same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def find(context: SchedulerContext, home: str) -> Programs:
    name_file = Path(home, "server_name")
    try:
        servers = parse_server_name(name_file.read_text(errors="replace"))
    except OSError as error:
        raise Refused(
            f"cannot read {name_file} ({error.strerror}); "
            "if Torque's home is elsewhere, name it in PBS_SERVER_HOME"
        ) from None
    if not servers or not all(re.fullmatch(r"\w[\w.-]*(:\d+)?", one) for one in servers):
        raise Refused(f"{name_file} must hold the host name of Torque's server, and nothing else")
    folders = [folder for folder in os.get_exec_path() + _USUAL_FOLDERS if os.path.isabs(folder)]
    strangers = []
    for qstat in dict.fromkeys(Path(folder, "qstat").resolve() for folder in folders):
        if not is_torques(str(qstat)):
            strangers += [f"{qstat} is not Torque's"] if qstat.exists() else []
            continue
        said = context.query(qstat, "--about", check=False)
        about = dict(re.findall(r"(HomeDir|Version):\s+(\S+)", said.out + said.err))
        if "Version" not in about or "HomeDir" not in about:
            strangers.append(f"{qstat} does not run: {said.err.strip()}")
        elif not (os.path.isdir(home + LAUNCHERS) or _is_same(about["HomeDir"], home)):
            strangers.append(f"{qstat} is built for {about['HomeDir']}")
        else:
            return Programs(os.path.realpath(home), qstat.parents[1], about["Version"], servers)
    raise Refused(
        "; ".join([f"found no commands of the Torque in {home}", *strangers])
        + "; put their folder on PATH"
    )
