"""The site that HTCondor's configuration describes."""

import shutil

from pbsreset.plugin import Costs, Refused, SchedulerContext, SiteFacts
from pbsreset.schedulers.htcondor.onhost.config import DUMP, Config
from pbsreset.schedulers.htcondor.onhost.jobs import JOB_VARIABLE
from pbsreset.toolkit.machine import addresses, is_this_host

# Rough seconds, from removing a DAG with 100 running and 1,000 idle jobs, and from wipes.
_COSTS = Costs(cancel_running=0.03, cancel_queued=5e-4, force_queued=3e-4, restore=4, rebuild=4)
_SERVER_SETTINGS = ("SCHEDD_HOST", "COLLECTOR_HOST", "NEGOTIATOR_HOST")


def host_of(address: str) -> str:
    """The host in any of HTCondor's ways to name a daemon: name@host, host:port, <ip:port?...>."""
    host = address.lstrip("<").partition("?")[0].rstrip(">").rpartition("@")[2]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return (host.partition(":")[0] if host.count(":") == 1 else host).lower()


def facts(config: Config) -> SiteFacts:
    schedds = [name for name in config.daemons if config[name].endswith("/condor_schedd")]
    if len(schedds) > 1:
        raise Refused(f"only one schedd can be reset, and this host has {', '.join(schedds)}")
    if not schedds and not config["SCHEDD_HOST"]:
        raise Refused(
            "DAEMON_LIST has no SCHEDD; if this host should have the queue, put SCHEDD back "
            "(`condor_config_val -verbose DAEMON_LIST` names the file), "
            "or else run pbsreset on the host that has it"
        )
    servers = [host_of(address) for name in _SERVER_SETTINGS for address in config.words(name)]
    elsewhere = [host for host in servers if not is_here(config, host)]
    return SiteFacts(
        version=config["CONDOR_VERSION"],
        server=elsewhere[0] if elsewhere else config["FULL_HOSTNAME"],
        home=config.spool,
        server_is_here=not elsewhere,
        privileged=config.privileged,
        job_variable=JOB_VARIABLE,
        costs=_COSTS,
        wipe_keeps_files=True,
        failover="HAD" in config.daemons or bool(config["MASTER_HA_LIST"]),
    )


def is_here(config: Config, host: str) -> bool:
    # NETWORK_HOSTNAME lets this host claim any name, but a connection goes where the name leads.
    is_only_claimed = config["NETWORK_HOSTNAME"] and addresses(host)
    is_own_name = host.lower() == config["FULL_HOSTNAME"].lower() and not is_only_claimed
    return is_own_name or is_this_host(host)


def load(context: SchedulerContext) -> Config:
    tool = shutil.which("condor_config_val")
    if tool is None:
        raise Refused("cannot find condor_config_val; add HTCondor's bin folder to PATH")
    result = context.command(tool, *DUMP, check=False)
    if result.code:
        raise Refused(f"cannot read HTCondor's configuration: {(result.err or result.out).strip()}")
    try:
        return Config(result.out)
    except OSError as error:
        raise Refused(str(error)) from None
