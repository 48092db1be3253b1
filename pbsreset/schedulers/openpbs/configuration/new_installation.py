"""What a new OpenPBS installation has, so that a baseline file need only hold the rest."""

from __future__ import annotations

import re
import socket
from pathlib import Path

from pbsreset.plugin import Configuration, Portability
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import attributes, reading
from pbsreset.schedulers.openpbs.configuration.import_checks import Checker
from pbsreset.schedulers.openpbs.onhost import config_files, habitat
from pbsreset.toolkit.configuration import file_sections, kind_of, name_of, of_kind
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files

_MOM_PORT = "15002"
_SERVER = {
    "default_queue": "workq",
    "log_events": "511",
    "mail_from": "adm",
    "query_other_jobs": "True",
    "resources_default.ncpus": "1",
    "default_chunk.ncpus": "1",
    "scheduler_iteration": "600",
    "resv_enable": "True",
    "node_fail_requeue": "310",
    "max_array_size": "10000",
    "pbs_license_min": "0",
    "pbs_license_max": "2147483647",
    "pbs_license_linger_time": "31536000",
    "eligible_time_enable": "False",
    "max_concurrent_provision": "5",
    "max_job_sequence_id": "9999999",
}
_SCHEDULER = {
    "sched_cycle_length": "00:20:00",
    "scheduler_iteration": "600",
    "preempt_queue_prio": "150",
    "preempt_prio": "express_queue, normal_jobs",
    "preempt_order": "SCR",
    "preempt_sort": "min_time_since_start",
    "log_events": "767",
    "server_dyn_res_alarm": "30",
}
# Older releases lack some of these, so each counts only where the installation shows it.
_WHERE_SHOWN = {
    "server": {
        "mailer": "/usr/sbin/sendmail",
        "resend_term_delay": "5",
        "clear_topjob_estimates_enable": "False",
    },
    "sched": {"job_run_wait": "runjob_hook"},
}
_HOOK = {
    "enabled": "true",
    "event": '""',
    "user": "pbsadmin",
    "alarm": "30",
    "order": "1",
    "debug": "false",
    "fail_action": "none",
}
_LOCAL_LINES = {
    # Every line of pbs.conf is local, except these settings, which name no place or role.
    r"pbs\.conf": r"(?i)(?!\s*(export\s+)?PBS_(LOG_HIGHRES_TIMESTAMP|LOCALLOG|SYSLOG\w*|"
    r"\w+_THREADS|USE_COMPRESSION|USE_MCAST|MAIL_HOST_NAME|REMOTE_VIEWER)\s*=)",
    r"(.*/)?pbs_environment": r"(TZ|PBS_(CONF_FILE|SERVER\w*|DEFAULT|\w+_PORT))=",
    r"(.*/)?mom_priv[^/]*/config": r"(?i)\s*\$(momname|port)\s",
    # A scheduler takes the jobs of a peer queue away from the server that has them.
    r"(.*/)?sched_priv[^/]*/sched_config": r"\s*peer_queue\s*:",
}


def portability(cluster: PbsCluster, present: Configuration) -> Portability:
    installed = _Installed(cluster, present)
    return Portability(
        installed.configuration(),
        installed.new_section,
        _LOCAL_LINES,
        places={"exec": cluster.here.conf.exec_dir},
        kinds=(*attributes.OBJECTS, "daemons"),
        check=Checker(cluster, present, installed.mom_here).check,
        ordered_kinds=("queue",),
    )


class _Installed:
    def __init__(self, cluster: PbsCluster, present: Configuration) -> None:
        self._cluster, self._present, self._conf = cluster, present, cluster.here.conf
        self._here = cluster.context.hosts.here
        by_mom = attributes.vnodes_by_mom(present)
        local = [mom for mom in by_mom if mom and is_this_host(mom)]
        self._port = present[by_mom[local[0]][0]].get("Port", _MOM_PORT) if local else _MOM_PORT
        self.mom_here = local[0] if local else socket.getfqdn(self._here)
        """This host, as the server spells it."""

    def configuration(self) -> Configuration:
        home, present = self._conf.values["PBS_HOME"], self._present
        custom = re.findall(r"(?m)^\s*([\w-]+)", files.text(f"{home}/server_priv/resourcedef"))
        built_in = [name for name in of_kind(present, "resource") if name_of(name) not in custom]
        default = {
            "sched_host": present.get("sched default", {}).get("sched_host", self.mom_here),
            "sched_priv": f"{home}/sched_priv",
            "sched_log": f"{home}/sched_logs",
        }
        # Only some releases give it these, and neither can be changed.
        for key in ("partition", attributes.SCHEDULER_PORT):
            if value := present.get("sched default", {}).get(key):
                default[key] = value
        return {
            **{name: present[name] for name in built_in},
            "server": _SERVER | self._where_shown("server"),
            "sched default": _SCHEDULER | self._where_shown("sched default") | default,
            "queue workq": {"queue_type": "Execution", "enabled": "True", "started": "True"},
            **self._nodes(),
            **self._hooks(),
            **self._files(),
        }

    def new_section(self, section: str) -> dict[str, str]:
        kind, name, home = kind_of(section), name_of(section), self._conf.values["PBS_HOME"]
        if kind == "sched":
            folders = {"sched_priv": f"{home}/sched_priv_{name}"}
            folders["sched_log"] = f"{home}/sched_logs_{name}"
            return _SCHEDULER | self._where_shown("sched default") | folders
        if kind == "node":
            return self._vnode(name, self.mom_here) | {"Port": self._port}
        if kind == "file":
            path = Path(section.split(" ", 2)[2])
            if str(path) in ("mom_priv/prologue", "mom_priv/epilogue"):
                return {"mode": "0755"}
            if path.name.startswith("sched_priv"):
                return {"mode": "0750"}
            if path.parent.name.startswith("sched_priv") and not config_files.is_usage(str(path)):
                return {"content": habitat.scheduler_files(self._cluster.here).get(path.name, "")}
        return {"resource": {"type": "string"}, "hook": _HOOK, "pbshook": _HOOK}.get(kind, {})

    def _where_shown(self, section: str) -> dict[str, str]:
        shown = self._present.get(section, {})
        return {key: value for key, value in _WHERE_SHOWN[kind_of(section)].items() if key in shown}

    def _vnode(self, name: str, mom: str) -> dict[str, str]:
        return {
            "Mom": mom,
            "resources_available.host": mom.partition(".")[0],
            "resources_available.vnode": name,
            "resv_enable": "True",
            "sharing": "default_shared",
        }

    def _nodes(self) -> Configuration:
        reported = self._cluster.everywhere(habitat.installed_vnode)
        reported |= {host: self._as_shown(host) for host in self._cluster.context.hosts.uninspected}
        return {
            f"node {name}": self._vnode(name, self.mom_here if host == self._here else host)
            | values
            for host, values in reported.items()
            if values and (name := host.partition(".")[0])
        }

    def _as_shown(self, host: str) -> dict[str, str]:
        """The natural vnode of a host that cannot be inspected, as the server shows it."""
        name = host.partition(".")[0]
        if not (shown := self._present.get(f"node {name}")):
            return {"Port": _MOM_PORT}
        keys = ("Port", attributes.ARCH, attributes.CPUS, "resources_available.mem")
        cpus = self._cluster.server.status("node", name, ["pcpus"]).get(name, {}).get("pcpus")
        return {key: shown[key] for key in keys if key in shown} | (
            {attributes.CPUS: cpus} if cpus else {}
        )

    def _hooks(self) -> Configuration:
        """The hooks that PBS ships, which pbs_habitat installs in a new home."""
        found = {}
        for file in sorted(Path(self._conf.exec_dir).glob("lib*/python/altair/pbs_hooks/*.HK")):
            values = dict(re.findall(r"(?m)^(\w+)=(.*)", file.read_text()))
            section = f"{'pbshook' if values.pop('type', '') == 'pbs' else 'hook'} {file.stem}"
            shown = self._present.get(section, {})
            if set(attributes.events(shown)) == set(attributes.events(values)):
                values["event"] = shown["event"]
            if shown or kind_of(section) == "hook":
                found[section] = _HOOK | values | reading.hook_texts(file.parent, file.stem)
        return found

    def _files(self) -> Configuration:
        records = self._cluster.everywhere(habitat.installed_records)
        for host, found in records.items():
            # pbs.conf belongs to the host, so keep its present owner, mode and link.
            found["pbs.conf"] = self._present[f"file {host} pbs.conf"] | {"content": ""}
        return file_sections(records)
