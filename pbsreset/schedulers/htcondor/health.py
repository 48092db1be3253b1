"""What is wrong with the daemons of DAEMON_LIST."""

from contextlib import suppress
from pathlib import Path

from pbsreset.onhost import logs
from pbsreset.plugin import Problem, SchedulerError
from pbsreset.schedulers.htcondor.pool import Pool

# Until the collector has these ads, no job is matched.
_ADS = {"SCHEDD": "Scheduler", "STARTD": "Machine", "NEGOTIATOR": "Negotiator"}


def problems(pool: Pool) -> list[Problem]:
    # Only who may act on the daemons can tell their processes from another pool's.
    found = _ailing(pool) if pool.site.privileged else []
    return [*(found or _silent(pool)), *_cores(pool)]


def _problem(pool: Pool, daemon: str, message: str, passing: bool) -> Problem:
    log = logs.last_lines(pool.config[f"{daemon}_LOG"])
    return Problem(daemon.lower(), message, tuple(log), passing=passing)


def _ailing(pool: Pool) -> list[Problem]:
    census = pool.census()
    ailments = {daemon: census.ailment(daemon) for daemon in pool.config.daemons}
    return [_problem(pool, daemon, text, False) for daemon, text in ailments.items() if text]


def _silent(pool: Pool) -> list[Problem]:
    config, silent = pool.config, {}
    try:
        pool.ping_schedd()
    except SchedulerError as error:
        silent["SCHEDD"] = f"does not answer: {error}"
    if "STARTD" in config.daemons:
        try:
            address = Path(config["STARTD_ADDRESS_FILE"]).read_text().partition("\n")[0]
            pool.tool("condor_status", "-direct", address, "-limit", "1", "-af", "Name")
        except (SchedulerError, OSError) as error:
            silent["STARTD"] = f"does not answer: {error}"
    if config["COLLECTOR_HOST"]:
        try:
            ads = {(ad.get("MyType"), str(ad.get("Machine"))) for ad in pool.advertised()}
        except SchedulerError as error:
            silent["COLLECTOR"] = f"does not answer: {error}"
        else:
            here = {kind for kind, machine in ads if machine == config["FULL_HOSTNAME"]}
            for daemon, kind in _ADS.items():
                if daemon in config.daemons and kind not in here:
                    silent.setdefault(daemon, "is not known to the collector")
    return [_problem(pool, daemon, text, True) for daemon, text in silent.items()]


def _cores(pool: Pool) -> list[Problem]:
    found = []
    for core in [*pool.config.log.glob("core"), *pool.config.log.glob("core.*")]:
        with suppress(FileNotFoundError):
            found.append(Problem("daemons", f"dumped {core}", happened_at=core.stat().st_mtime))
    return found
