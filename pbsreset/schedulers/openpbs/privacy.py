"""How a private OpenPBS differs from a new installation, at its start and after every reset.

Each function leaves any other installation as it is.
"""

from __future__ import annotations

import os
import pwd
from dataclasses import replace
from pathlib import Path

from pbsreset.plugin import Configuration, Portability
from pbsreset.schedulers.openpbs import private_nodes
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.pbs_family.private import Access, require_local_node
from pbsreset.toolkit.configuration import of_kind

# Unlike the rest of Access, a baseline may change this.
_HIDE_JOBS = {"query_other_jobs": "False"}
_LOG_FOLDERS = ("server_logs", "sched_logs", "mom_logs", "server_priv/accounting")
_CGROUPS_HOOK = "hook pbs_cgroups"
_IS_NEW = "the private server is new"


def adapt_new_home(cluster: PbsCluster) -> None:
    """Adapt a private scheduler's new home, before the daemons first start in it."""
    home, settings = cluster.here.home, cluster.here.conf
    if not (access := Access.of(home)):
        return
    cluster.context.keep_fact(_IS_NEW, True)
    # Every job gets these variables, so that its own commands reach this server.
    with open(f"{home}/pbs_environment", "a") as environment:
        print(f"PBS_CONF_FILE={settings.path}", file=environment)
        print(
            f"PBS_BATCH_SERVICE_PORT={settings.values['PBS_BATCH_SERVICE_PORT']}", file=environment
        )
    # The datastore must listen on the host's outer address, but need admit no other host.
    admitted = Path(home, "datastore/pg_hba.conf")
    admitted.write_text(admitted.read_text().replace("0.0.0.0/0", "samehost"))
    # The logs name every job.
    for folder in _LOG_FOLDERS:
        os.chown(f"{home}/{folder}", -1, pwd.getpwnam(access.manager or "root").pw_gid)
        os.chmod(f"{home}/{folder}", 0o750)


def adapt_new_server(cluster: PbsCluster) -> None:
    """Set a new private server's access rules and nodes, once it answers.

    This happens only after `adapt_new_home`, which may have been in a run that was killed.
    """
    if cluster.context.fact(_IS_NEW) and (access := Access.of(cluster.here.home)):
        cluster.server.assign("server", access.enforced(_HIDE_JOBS))
        private_nodes.create(cluster)
        cluster.context.keep_fact(_IS_NEW, None)


def portability(usual: Portability, cluster: PbsCluster) -> Portability:
    """An export leaves these differences out, and an import keeps them."""
    if not (access := Access.of(cluster.here.home)):
        return usual

    def check(typed: Configuration) -> Configuration:
        wanted = usual.check(private_nodes.with_hosts_values(typed, usual))
        wanted["server"] = access.enforced(wanted["server"])
        for section in of_kind(wanted, "node"):
            for host in filter(None, wanted[section].get("Mom", "").split(",")):
                require_local_node(section, host)
        if wanted.get(_CGROUPS_HOOK, {}).get("enabled") == "true":
            # It would take the cgroups of the machine's jobs for orphans, and kill those jobs.
            wanted[_CGROUPS_HOOK] = wanted[_CGROUPS_HOOK] | {"enabled": "false"}
            cluster.context.warn("pbs_cgroups stays disabled, since the cgroups are the machine's")
        return wanted

    server = access.enforced(usual.installed["server"] | _HIDE_JOBS)
    return replace(
        usual, installed=private_nodes.installed(usual) | {"server": server}, check=check
    )
