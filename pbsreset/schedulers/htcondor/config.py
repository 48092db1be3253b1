"""HTCondor's configuration, as its own tool expands it, and the site that it describes."""

import os
import pwd
import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from pbsreset.plugin import Refused, SchedulerContext, SiteFacts
from pbsreset.schedulers.htcondor.onhost.jobs import JOB_VARIABLE
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost.users import user_name

_ASSIGNMENT = re.compile(r"([\w.]+) (?:= ?(.*)|@=(\w+))")
_NAME = re.compile(r'^Name = "(.*)"$', re.MULTILINE)
_EXECUTE = re.compile(r"(SLOT\d+_|LOCAL_UNIV_)?EXECUTE")


def parse(dump: str) -> dict[str, str]:
    """Read the output of `condor_config_val -dump`. Names come back in capitals."""
    values, lines = {}, iter(dump.split("\n"))
    for line in lines:
        if found := _ASSIGNMENT.fullmatch(line):
            name, value, tag = found.groups()
            if tag:
                value = "\n".join(iter(lambda: next(lines, f"@{tag}"), f"@{tag}"))  # noqa: B023
            values[name.upper()] = value.strip()
    return values


def host_of(address: str) -> str:
    """The host in any of HTCondor's ways to name a daemon: name@host, host:port, <ip:port?...>."""
    host = address.lstrip("<").partition("?")[0].rstrip(">").rpartition("@")[2]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return (host.partition(":")[0] if host.count(":") == 1 else host).lower()


class Config:
    def __init__(self, dump: str) -> None:
        self.dump = dump
        self.values = parse(dump)
        for name in ("SPOOL", "LOG", "BIN"):
            if not os.path.isabs(self[name]):
                raise Refused(f"HTCondor's {name} is {self[name]!r}; make it an absolute path")
        self.spool, self.log = Path(self["SPOOL"]).resolve(), Path(self["LOG"]).resolve()
        self.daemons = list(dict.fromkeys(["MASTER", *map(str.upper, self.words("DAEMON_LIST"))]))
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

    def words(self, name: str) -> list[str]:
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
        masters = [
            one for one in psutil.process_iter(["name"]) if one.info["name"] == "condor_master"
        ]
        seen = [one.as_dict(["cwd", "uids"]) for one in masters if one.is_running()]
        return (
            uid
            if any(one["cwd"] == str(self.log) and one["uids"].real == uid for one in seen)
            else 0
        )

    def _schedd_name(self) -> str:
        """How its jobs' GlobalJobId begins. Other schedds' jobs may run on this host too."""
        with suppress(OSError):
            own_ad = Path(self["SCHEDD_DAEMON_AD_FILE"]).read_text(errors="replace")
            if not self["SCHEDD_HOST"] and (found := _NAME.search(own_ad)):
                return found[1]
        host = self["FULL_HOSTNAME"]
        name = self["SCHEDD_HOST"] or self["SCHEDD_NAME"]
        if "@" in name or self["SCHEDD_HOST"]:
            return name
        name = name or (user_name(self.owner) if self.owner else host)
        return (
            host if name.lower() in (host.lower(), self["HOSTNAME"].lower()) else f"{name}@{host}"
        )

    def site(self) -> SiteFacts:
        schedds = [name for name in self.daemons if self[name].endswith("/condor_schedd")]
        if len(schedds) > 1:
            raise Refused(f"only one schedd can be reset, and this host has {', '.join(schedds)}")
        if not schedds and not self["SCHEDD_HOST"]:
            raise Refused("DAEMON_LIST has no SCHEDD; run pbsreset on the host that has the queue")
        servers = map(host_of, [*self.words("SCHEDD_HOST"), *self.words("COLLECTOR_HOST")])
        elsewhere = [host for host in servers if not self.is_here(host)]
        return SiteFacts(
            version=self["CONDOR_VERSION"],
            server=elsewhere[0] if elsewhere else self["FULL_HOSTNAME"],
            home=self.spool,
            server_is_here=not elsewhere,
            privileged=self.privileged,
            job_variable=JOB_VARIABLE,
            failover="HAD" in self.daemons or bool(self["MASTER_HA_LIST"]),
        )

    def is_here(self, host: str) -> bool:
        return host.lower() == self["FULL_HOSTNAME"].lower() or is_this_host(host)


def load(context: SchedulerContext) -> Config:
    tool = shutil.which("condor_config_val")
    if tool is None:
        raise Refused("cannot find condor_config_val; add HTCondor's bin folder to PATH")
    result = context.command(tool, "-dump", "-expand", check=False)
    if result.code:
        raise Refused(f"cannot read HTCondor's configuration: {(result.err or result.out).strip()}")
    return Config(result.out)
