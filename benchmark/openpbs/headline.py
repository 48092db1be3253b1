"""The README's OpenPBS cases. They run on an isolated host, whose scheduler they destroy."""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmark.openpbs import contenders as ways
from benchmark.openpbs.host import TIMEOUT_SECONDS, claimed
from benchmark.openpbs.stage import PBSRESET, Stage
from benchmark.results import Notes
from benchmark.shell import run
from benchmark.timing import Case, Contender, wait_until
from pbsreset.testing import CleanPbs

USER = "benchmark"
INIT_SCRIPT, IN_A_TEST_RUN = "init script", "pbsreset-library"

_QUEUED = 10_000
_UNTIL_FREE = "until pbsnodes -a 2>&1 | grep -q 'state = free'; do sleep 0.05; done"


def on_the_machines(scale: float) -> Iterator[Case]:
    """The host's OpenPBS must have its stock timing."""
    stage = _stage()

    def load_empty() -> None:
        stage.enter(stage.site())
        stage.expect(None)
        stage.settle()

    def restart() -> None:
        run(stage.init_script, "restart")

    yield _queued(stage, "machine-queued", scale, [ways.command()])
    title = "an empty OpenPBS, restarted"
    yield Case(
        "machine-restart", title, load_empty, stage.observer, [Contender(INIT_SCRIPT, restart)]
    )
    yield _first_start(stage)


def on_a_private_one(scale: float) -> Iterator[Case]:
    stage = _stage()
    qdel = ways.removal(stage, "qdel", scheduling=False, most=1)
    yield _queued(stage, "private-queued", scale, [ways.command(), qdel])


def _stage() -> Stage:
    return Stage(claimed(socket.gethostname(), USER), lambda text: None)


def _queued(stage: Stage, name: str, scale: float, contenders: list[Contender]) -> Case:
    count = max(1, round(_QUEUED * scale))

    def load() -> None:
        stage.enter(stage.queued(count), count)
        stage.expect(None)
        stage.settle()

    title = f"{count:,} queued OpenPBS jobs, state preserved"
    return Case(name, title, load, stage.observer, contenders)


def _first_start(stage: Stage) -> Case:
    def until_free(*words: str) -> Notes:
        """The removal of a private one, which follows, is not counted."""
        began = time.time()
        return {"own_seconds": float(run(*words).split()[-1]) - began}

    def load() -> None:
        stage.host.kill()
        run("rm", "-rf", "--one-file-system", "--", stage.host.home)
        run("sync")

    script = f"{_UNTIL_FREE}; date +%s.%N"
    private = [str(PBSRESET), "private", "--scheduler", "openpbs", "--", "sh", "-c", script]
    by_script = ["sh", "-c", f'"$0" start; {script}', str(stage.init_script)]
    # The first one on a machine builds a template.
    run(*private)
    contenders = [
        Contender("pbsreset", lambda: until_free(*private)),
        Contender(INIT_SCRIPT, lambda: until_free(*by_script), most_runs=1),
    ]
    title = "a new OpenPBS, until its node is free"
    return Case("private-start", title, load, lambda: None, contenders, already_clean=True)


def after_a_test(_scale: float) -> Iterator[Case]:
    """One running job and one changed setting. With two hosts, the job runs on the other."""
    server = socket.gethostname()
    nodes = [line for line in run("pbsnodes", "-a").splitlines() if line[:1].isalpha()]
    on_node = ["ssh", nodes[-1]] if nodes[1:] else ["sh", "-c"]

    def job_runs() -> bool:
        return not subprocess.run([*on_node, f"pgrep -u {USER} -x sleep >/dev/null"]).returncode

    def load() -> None:
        run("qmgr", "-c", "set server max_user_run = 10")
        qsub = ["qsub", "-f", "-l", f"select=host={nodes[-1]}", "-o", "/dev/null", "-j", "oe"]
        run("runuser", "-u", USER, "--", *qsub, "--", "/bin/sleep", "600")
        wait_until(lambda: None if job_runs() else "the job has not begun", TIMEOUT_SECONDS)

    def observe() -> str | None:
        is_left = run("qselect") or "max_user_run" in run("qmgr", "-c", "list server") or job_runs()
        return "the job or the setting is left" if is_left else None

    run(PBSRESET, "baseline", "save", "clean", "--server", server)
    title = f"a job and a setting, to a baseline, on {'two hosts' if nodes[1:] else 'one host'}"
    command = ways.command("--baseline", "clean", "--server", server)
    case = Case(f"hosts-{len(nodes)}", title, load, observe, [command], 7, already_clean=True)
    yield case
    with CleanPbs(baseline="clean", server=server) as clean:

        def reset() -> Notes:
            return {"strategy": str(clean.reset().strategy)}

        in_run = Contender(IN_A_TEST_RUN, reset, "library call")
        yield replace(case, name=f"{case.name}-test-run", contenders=[in_run])
