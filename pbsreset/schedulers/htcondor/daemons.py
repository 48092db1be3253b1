"""Stops, starts and revives this host's daemons."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress

from pbsreset.onhost import daemons, logs, processes
from pbsreset.plugin import SchedulerError
from pbsreset.schedulers.htcondor.pool import Pool

_NOTE = "htcondor-environment"
_KEPT_VARIABLES = ("CONDOR_CONFIG=", "CONDOR_IDS=", "_CONDOR_", "PATH=", "LD_LIBRARY_PATH=", "TZ=")
_FAST_SHUTDOWN_SECONDS = 5.0
_MOST_FORK_SECONDS = 3.0
_MOST_START_SECONDS = 60.0


def stop(pool: Pool) -> None:
    """By SIGKILL: any orderly shutdown would end every job at once, whatever --kill-rate says."""
    if master := pool.census().daemon("MASTER"):
        entries = processes.raw_environment(master.pid).split(b"\0")
        pool.session.note(_NOTE, _kept(map(os.fsdecode, entries)))
    for _ in pool.session.deadline.poll("the daemons to end"):
        census = pool.census()
        if not (left := [*census.standing(), *census.per_job()]):
            return
        # All are frozen first, or the last ones would react to the end of the first.
        for daemon in left:
            processes.send(daemon, signal.SIGSTOP)
        daemons.end(left, signal.SIGKILL, pool.session.deadline.remaining())


def revive(pool: Pool) -> list[str]:
    """Have every daemon of DAEMON_LIST running, and the schedd answering. Say what was done."""
    census, done = pool.census(), []
    for daemon in census.standing():
        if daemon.state == "T" and processes.send(daemon, signal.SIGCONT):
            done.append(f"woke {processes.describe(daemon)}")
    dead = [name for name in pool.config.daemons if census.daemon(name) is None]
    if "MASTER" in dead:
        _end_orphans(pool)
        _start_master(pool)
        done.append("started the master and its daemons")
    else:
        for name in dead:
            # The master would do this itself, after a delay that grows with each death.
            _ask_master(pool, name)
            done.append(f"started the {name.lower()}")
    if done:
        _await_daemons(pool)
    return done


def _kept(entries: Iterable[str]) -> list[str]:
    """The part of an environment that configures the master."""
    return [entry for entry in entries if entry.upper().startswith(_KEPT_VARIABLES)]


def _end_orphans(pool: Pool) -> None:
    """They hold the ports and the queue. They would quit on noticing that the master has gone."""
    orphans = pool.census().standing()
    # The others need the procd in order to end their jobs.
    others = [orphan for orphan in orphans if orphan.name != "condor_procd"]
    with suppress(TimeoutError):
        daemons.end(others, signal.SIGQUIT, _FAST_SHUTDOWN_SECONDS)
    daemons.end(orphans, signal.SIGKILL, pool.session.deadline.remaining())


def _start_master(pool: Pool) -> None:
    config, session = pool.config, pool.session
    # The master takes an old address file for a sign that its daemon is ready.
    for name in config.daemons:
        if config[f"{name}_ADDRESS_FILE"]:
            with suppress(FileNotFoundError):
                os.unlink(config[f"{name}_ADDRESS_FILE"])
    ours = [f"{name}={value}" for name, value in os.environ.items()]
    environment = session.noted(_NOTE) or _kept(ours)
    session.command("env", "-i", *environment, config["MASTER"], user=pool.owner)


def _ask_master(pool: Pool, daemon: str) -> None:
    with open(pool.config["MASTER_ADDRESS_FILE"]) as file:
        address = file.readline().strip()
    pool.tool("condor_on", "-addr", address, "-daemon", daemon)


def _await_daemons(pool: Pool) -> None:
    wrong = ""
    for waited in pool.session.deadline.poll(lambda: f"the daemons: {wrong}"):  # noqa: B023
        census = pool.census()
        try:
            for name in pool.config.daemons:
                pool.require(name, census)
            pool.jobs("false")
            return
        except SchedulerError as error:
            wrong = str(error)
        if waited > (_MOST_START_SECONDS if census.daemon("MASTER") else _MOST_FORK_SECONDS):
            log = logs.last_lines(pool.config["MASTER_LOG"])
            raise SchedulerError("\n    ".join([f"HTCondor did not start: {wrong}", *log]))
