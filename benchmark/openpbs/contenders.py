"""pbsreset, and the other ways to reset OpenPBS, each as an expert would write it."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from benchmark.memory import PeakMemory
from benchmark.openpbs.host import PID_FILES
from benchmark.openpbs.observer import connections_logged
from benchmark.openpbs.stage import PBSRESET, Stage
from benchmark.openpbs.warm import WarmProcess
from benchmark.results import Notes
from benchmark.shell import run
from benchmark.timing import Contender, Failed

_SESSIONS = "sessions=$(qstat -f | sed -n 's/^    session_id = //p' | paste -sd,)\n"
_FORCE = "qdel -Wforce -Wsuppress_email=1 $(qselect)\n"

_REMOVALS = {
    "qdel": "qdel $(qselect)\n",
    "qdel-force": "qdel -Wforce $(qselect)\n",
    # Killed jobs vanish, and a list that ends with a vanished job crashes the server. So a held
    # job is submitted, which is listed last.
    "kill": _SESSIONS
    + 'runuser -u "$user" -- qsub -f -h -- /bin/true\n'
    + 'pkill -KILL -s "$sessions"\n'
    + _FORCE,
    # Without its MoM no job vanishes, and the MoM does not search for each one's processes.
    "kill-with-mom": _SESSIONS
    + 'kill -KILL "$(cat "$home/mom_priv/mom.lock")"\n'
    + 'pkill -KILL -s "$sessions"\n'
    + _FORCE
    + 'rm -rf "$home"/mom_priv/jobs/*\n'
    + "pbs_mom\n",
    "qdel-force-quiet": _FORCE,
}


def removal(stage: Stage, name: str, *, scheduling: bool, most: int | None = None) -> Contender:
    """One qdel for all jobs, with scheduling off meanwhile."""
    script = _REMOVALS[name]
    if scheduling:
        switch = "qmgr -c 'set server scheduling = {}'\n"
        script = switch.format(False) + script + switch.format(True)
    return replace(_script(stage, name, script), most_runs=most)


def reinstall(stage: Stage) -> Contender:
    return _script(stage, "stop-delete-start", '"$init" stop; rm -rf "$home"; "$init" start')


def three_queries(stage: Stage) -> Contender:
    return _script(stage, "three-queries", "qselect; qmgr -c 'list server'; pbsnodes -a")


def _script(stage: Stage, name: str, script: str) -> Contender:
    """Its exit code is ignored: only the observer judges."""
    text = f"user=$1 home=$2 init=$3\n{script}"
    arguments = (stage.host.user.pw_name, stage.host.home, stage.init_script)

    def act() -> None:
        run("sh", "-c", text, name, *arguments, check=False)

    return Contender(name, act, "shell script")


def python_start() -> Contender:
    def act() -> None:
        run(sys.executable, "-c", "import sh, psutil, stevedore")

    return Contender("python-start", act)


def command(*options: str, strategy: str = "auto", memory: bool = False) -> Contender:
    def reset(started: Callable[[int], None] | None = None) -> Notes:
        arguments = ("--yes", "--json", "--strategy", strategy, *options)
        report = json.loads(run(PBSRESET, *arguments, started=started))
        return {"strategy": report["strategy"]}

    def watched() -> Notes:
        with PeakMemory(ignored=PID_FILES) as peak:
            try:
                return {**reset(peak.follow), "megabytes": peak.megabytes}
            except Failed as error:
                raise Failed(f"{error} (peak memory until then: {peak.megabytes:.0f} MB)") from None

    name = "pbsreset" if strategy == "auto" else f"pbsreset-{strategy}"
    return Contender(name, watched if memory else reset)


def library(process: WarmProcess, load: Callable[[], None], **options: object) -> Contender:
    def act() -> Notes:
        return process.call("reset", **options)

    @cache
    def warm_up() -> None:
        """pbsreset imports late, so only a call like the timed ones warms it."""
        load()
        act()

    return Contender("pbsreset-library", act, "library call", prepare=warm_up)


def ptl(stage: Stage, process: WarmProcess, call: str, state: Callable[[], str]) -> Contender:
    @cache
    def start_up() -> None:
        stage.enter(state())
        process.prepare(call)

    name = call.replace("_", "-")
    return Contender(name, lambda: process.call(call), "library call", prepare=start_up)


def counting_connections(stage: Stage, contender: Contender) -> Contender:
    def act() -> Notes:
        before = connections_logged(stage.host)
        start = time.perf_counter()
        notes = contender.act() or {}
        seconds = time.perf_counter() - start
        connections = connections_logged(stage.host) - before
        return {"own_seconds": seconds, **notes, "connections": connections}

    return replace(contender, act=act)
