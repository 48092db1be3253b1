"""One host's configuration, as HTCondor's own tool expands it."""

import os
import pwd
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Dict, List

from pbsreset.toolkit.onhost import files, processes
from pbsreset.toolkit.onhost.processes import user_name

DUMP = ("-dump", "-expand")
_SECONDS = 30
_ASSIGNMENT = re.compile(r"([\w.]+) (?:= ?(.*)|@=(\w+))")
_NAME = re.compile(r'^Name = "(.*)"$', re.MULTILINE)
_EXECUTE = re.compile(r"(SLOT\d+_|LOCAL_UNIV_)?EXECUTE")


def parse(dump: str) -> Dict[str, str]:
    """Read the output of `condor_config_val -dump`. Names come back in capitals."""
    values, lines = {}, iter(dump.split("\n"))
    for line in lines:
        found = _ASSIGNMENT.fullmatch(line)
        if found:
            name, value, tag = found.groups()
            if tag:
                value = "\n".join(iter(lambda: next(lines, f"@{tag}"), f"@{tag}"))  # noqa: B023
            values[name.upper()] = value.strip()
    return values


class Config:
    def __init__(self, dump: str) -> None:
        self.dump = dump
        self.values = parse(dump)
        for name in ("SPOOL", "LOG", "BIN"):
            if not os.path.isabs(self[name]):
                raise OSError(f"HTCondor's {name} is {self[name]!r}; make it an absolute path")
        self.spool, self.log = Path(self["SPOOL"]).resolve(), Path(self["LOG"]).resolve()
        self.daemons = list(dict.fromkeys(["MASTER", *map(str.upper, self.words("DAEMON_LIST"))]))
        self.has_queue = any(self[name].endswith("/condor_schedd") for name in self.daemons)
        self.execute = sorted(
            {path for name, path in self.values.items() if path and _EXECUTE.fullmatch(name)}
        )
        self.owner = self._owner()
        self.privileged = os.geteuid() in (0, self.owner)
        self.acting_user = user_name(self.owner) if os.geteuid() == 0 and self.owner else None
        """As whom root acts on a personal pool, which need not trust root."""
        self.schedd = self._schedd_name().lower()

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    def words(self, name: str) -> List[str]:
        return self[name].replace(",", " ").split()

    def program(self, name: str) -> str:
        path = os.path.join(self["BIN"], name)
        return path if os.path.exists(path) else os.path.join(self["SBIN"], name)

    def _owner(self) -> int:
        """Who runs the daemons. A spool of HTCondor's service account usually means root."""
        try:
            uid = self.spool.stat().st_uid
        except FileNotFoundError:
            return 0
        service = (os.environ.get("CONDOR_IDS") or self["CONDOR_IDS"]).partition(".")[0]
        with suppress(KeyError):
            service = service or str(pwd.getpwnam("condor").pw_uid)
        if str(uid) != service:
            return uid
        masters = [one.pid for one in processes.scan() if one.name == "condor_master"]
        ours = [pid for pid in masters if processes.link(pid, "cwd") == str(self.log)]
        return uid if uid in map(processes.owner, ours) else 0

    def _schedd_name(self) -> str:
        """How its jobs' GlobalJobId begins. Other schedds' jobs may run on this host too."""
        with suppress(OSError):
            own_ad = files.text(self["SCHEDD_DAEMON_AD_FILE"])
            found = _NAME.search(own_ad)
            if found and not self["SCHEDD_HOST"]:
                return found.group(1)
        host = self["FULL_HOSTNAME"]
        name = self["SCHEDD_HOST"] or self["SCHEDD_NAME"]
        if "@" in name or self["SCHEDD_HOST"]:
            return name
        name = name or (user_name(self.owner) if self.owner else host)
        return (
            host if name.lower() in (host.lower(), self["HOSTNAME"].lower()) else f"{name}@{host}"
        )


def ask(environment: Dict[str, str], *options: str) -> str:
    """What condor_config_val prints, as it reads the files now."""
    try:
        done = subprocess.run(
            ["condor_config_val", *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError("timed out waiting for condor_config_val") from None
    if done.returncode:
        raise OSError(f"cannot read HTCondor's configuration: {os.fsdecode(done.stdout).strip()}")
    return os.fsdecode(done.stdout)


def sources(environment: Dict[str, str]) -> List[str]:
    """The files in the order in which they are read, the main one first."""
    listed = re.findall(r"^\t(/.*)$", ask(environment, "-config"), re.MULTILINE)
    return list(filter(os.path.isfile, listed))
