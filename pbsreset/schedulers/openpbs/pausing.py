"""Switches off what starts or submits jobs, and puts settings back."""

from pbsreset.plugin import Session, Settings
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.connection import Rejected
from pbsreset.schedulers.openpbs.onhost import conf, hook_runs
from pbsreset.schedulers.openpbs.onhost.census import Census
from pbsreset.schedulers.openpbs.server import Objects, Server

_PERIODIC = {"periodic", "exechost_periodic"}
# A hook that also takes part in ending a job has to stay on.
_AT_JOB_END = {"execjob_preterm", "execjob_epilogue", "execjob_end", "jobobit"}


def pause(session: Session, server: Server) -> None:
    hooks = [
        name
        for name, hook in server.status("hook").items()
        if (events := set(hook.get("event", "").split(","))) & _PERIODIC
        and not events & _AT_JOB_END
        and hook.get("enabled") == "true"
    ]
    scheduling = server.status("sched", attributes=["scheduling"])
    earlier: Settings = {f"hook {name}": {"enabled": "true"} for name in hooks}
    for name, values in scheduling.items():
        earlier[f"sched {name}"] = {"scheduling": values.get("scheduling", "False")}
    if _only_scheduler_says_on(server, scheduling):
        # Setting it again would switch the server's copy on too.
        earlier["sched default"] = {"scheduling": None}
    session.remember(earlier)
    for name in hooks:
        server.assign(f"hook {name}", {"enabled": "false"})
    if not session.request.spares_jobs and (hooks or hook_runs.lingering(Census(conf.load()))):
        session.hosts.everywhere(hook_runs.kill, hooks, session.deadline.remaining())
        # With its last breath, a hook may have turned scheduling on.
        scheduling = server.status("sched", attributes=["scheduling"])
    for name, values in scheduling.items():
        if values.get("scheduling") == "True":
            server.assign(f"sched {name}", {"scheduling": "False"})


def _only_scheduler_says_on(server: Server, schedulers: Objects) -> bool:
    is_on = schedulers.get("default", {}).get("scheduling") == "True"
    return is_on and server.attributes("scheduling").get("scheduling") == "False"


def put_back(server: Server, earlier: Settings) -> None:
    # Scheduling comes last, so that the first cycle finds everything else as it was.
    for section in sorted(earlier, key=lambda section: section.startswith("sched ")):
        kind, _, name = section.partition(" ")
        if kind == datastore.SECTION:
            datastore.write_settings(earlier[section][datastore.SETTINGS_FILE] or "")
            continue
        # Even an unchanged value would overwrite the server's copy.
        if kind == "sched" and earlier[section] == server.status(kind, "", ["scheduling"]).get(
            name
        ):
            continue
        try:
            server.assign(section, earlier[section])
        except Rejected:
            if kind == "server" or name in server.status(kind):
                raise
