"""Switches off what starts or submits jobs, and puts settings back."""

from pbsreset.plugin import Settings
from pbsreset.schedulers.openpbs import datastore, nodes
from pbsreset.schedulers.openpbs.cluster import STOPPED, PbsCluster
from pbsreset.schedulers.openpbs.onhost import scripts
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.worker import Rejected

_PERIODIC = {"periodic", "exechost_periodic"}
# A hook that also takes part in ending a job has to stay on.
_AT_JOB_END = {"execjob_preterm", "execjob_epilogue", "execjob_end", "jobobit"}


def pause(cluster: PbsCluster) -> None:
    context, server = cluster.context, cluster.server
    enabled = {
        name: hook for name, hook in server.status("hook").items() if hook.get("enabled") == "true"
    }
    if any("offline_vnodes" in hook.get("fail_action", "") for hook in enabled.values()):
        nodes.remember_for_kill(cluster)
    hooks = [
        name
        for name, hook in enabled.items()
        if (events := set(hook.get("event", "").split(","))) & _PERIODIC
        and not events & _AT_JOB_END
    ]
    scheduling = server.status("sched", attributes=["scheduling"])
    earlier: Settings = {f"hook {name}": {"enabled": "true"} for name in hooks}
    for name, values in scheduling.items():
        earlier[f"sched {name}"] = {"scheduling": values.get("scheduling", "False")}
    is_on = scheduling.get("default", {}).get("scheduling") == "True"
    if is_on and server.attribute("scheduling") == "False":
        # Unset it afterwards, which means on. Setting it would switch the server's copy on too.
        earlier["sched default"] = {"scheduling": None}
    context.remember(earlier)
    for name in hooks:
        server.assign(f"hook {name}", {"enabled": "false"})
    if not context.request.spares_jobs and (hooks or scripts.hook_runs(Census(cluster.here))):
        cluster.everywhere(scripts.kill_hook_runs, hooks, context.deadline.remaining())
        # Look again, since a hook may have turned scheduling on just before it was killed.
        scheduling = server.status("sched", attributes=["scheduling"])
    for name, values in scheduling.items():
        if values.get("scheduling") == "True":
            server.assign(f"sched {name}", {"scheduling": "False"})


def put_back(cluster: PbsCluster, earlier: Settings) -> None:
    server = cluster.server
    if STOPPED in earlier:
        cluster.revive()
    nodes.put_back(cluster, earlier.get(nodes.SECTION, {}))
    # Put scheduling back last, so that the first cycle finds everything else as it was.
    for section in sorted(
        earlier.keys() - {STOPPED, nodes.SECTION}, key=lambda one: (one.startswith("sched "), one)
    ):
        (kind, _, name), values = section.partition(" "), earlier[section]
        if kind == datastore.SECTION:
            datastore.write_settings(cluster, values[datastore.SETTINGS_FILE] or "")
            continue
        # Skip a switch that is right already: setting it would overwrite the server's copy.
        if kind == "sched" and values == server.status(kind, "", ["scheduling"]).get(name):
            continue
        try:
            server.assign(section, values)
        except Rejected:
            # Skip a deleted object, and a value that took effect despite the error, as
            # enabling a periodic hook with no script does.
            present = server.attributes() if kind == "server" else server.status(kind).get(name)
            if present is not None and any(present.get(key) != values[key] for key in values):
                raise
