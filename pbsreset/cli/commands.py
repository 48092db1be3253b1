"""Each command: one library call, and its result as JSON fields and as lines."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import pbsreset
from pbsreset.cli import terminal
from pbsreset.results import counted


class Output(NamedTuple):
    fields: dict[str, Any]
    lines: list[str]


def reset(yes: bool = False, **options: Any) -> Output:
    confirm = terminal.confirm if terminal.is_interactive() and not yes else None
    with terminal.progress_line() as progress:
        report = pbsreset.reset(confirm=confirm, progress=progress, **options)
    if not report.dry_run:
        return Output(asdict(report), [str(report)])
    steps = [f"  {number}. {step}" for number, step in enumerate(report.steps, 1)]
    drift = [f"  differs: {line}" for line in report.drift]
    steps += [f"  may fall back to {name}" for name in report.fallbacks]
    heading = f"dry run: {report.strategy} ({report.reason})"
    return Output(asdict(report), [heading, *(steps or ["  nothing to do"]), *drift])


def status(**options: Any) -> Output:
    return _described(pbsreset.status(**options))


def wait(**options: Any) -> Output:
    with terminal.progress_line() as progress:
        return _described(pbsreset.wait(progress=progress, **options))


def _described(found: pbsreset.Status) -> Output:
    """What is wrong comes first, and the logs that explain it last."""
    facts = [
        f"{found.scheduler} {found.version} on {found.server}, home {found.home}",
        f"{found.workload or 'jobs unknown'}, {counted(found.job_processes, 'job process')}",
    ]
    unseen = [
        f"  host {host}: not inspected: {why}" for host, why in found.uninspected_hosts.items()
    ]
    if found.ok:
        return Output(asdict(found), [*facts, "healthy", *unseen])
    wrong = [f"  {problem.part}: {problem.message}" for problem in found.problems]
    logs = [
        "\n    ".join([f"the log for {problem.part} ends:", *problem.log])
        for problem in found.problems
        if problem.log
    ]
    remedy = [found.remedy] if found.remedy else []
    return Output(asdict(found), ["not healthy:", *wrong, *unseen, *remedy, *facts, *logs])


def strategies() -> Output:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = pbsreset.strategies()
    width = max(map(len, found), default=0)
    return Output(
        {"ok": True, "strategies": found, "warnings": [str(one.message) for one in caught]},
        [f"{name:{width}}  destroys {destroys}" for name, destroys in found.items()],
    )


def baseline(action: str, name: str = "", file: str = "", **options: Any) -> Output:
    if file == "-":
        raise pbsreset.UsageError(f"baseline {action} takes a file, not standard input or output")
    if action == "list":
        names = pbsreset.list_baselines(**options)
        return Output({"ok": True, "baselines": names}, names)
    if options.get("server_only") and action != "delete":
        terminal.say("pbsreset: with --server-only, the files of other hosts are left out")
    if action == "diff":
        drift = pbsreset.diff_baseline(name, **options)
        return Output({"ok": not drift, "baseline": name, "drift": drift}, drift)
    if action == "export":
        from pbsreset.api import export_and_list_secrets

        if secrets := export_and_list_secrets(name, file, **options):
            held = ", ".join(secrets)
            terminal.say(f"pbsreset: only its owner may read {file}, since it holds {held}")
        fields = {"ok": True, "baseline": name, "file": file}
        return Output(fields, [f"exported baseline {name} to {file}"])
    if action == "delete":
        pbsreset.delete_baseline(name, **options)
        return Output({"ok": True, "baseline": name}, [f"deleted baseline {name}"])
    if action == "import":
        done, replaced = "imported", pbsreset.import_baseline(name, file, **options)
    else:
        from pbsreset.api import save_or_replace_baseline

        done, replaced = "saved", save_or_replace_baseline(name, **options)
    line = f"{done} baseline {name}" + (", which replaced an earlier one" if replaced else "")
    return Output({"ok": True, "baseline": name, "replaced": replaced}, [line])


def end(job: str, how: str, **options: Any) -> Output:
    pbsreset.end_job(job, how, **options)
    return Output({"ok": True, "job": job, "ended_as": how}, [f"ended job {job} as {how}"])


def prune(**options: Any) -> Output:
    deleted = pbsreset.prune_archives(**options)
    return Output({"ok": True, "deleted": deleted}, [f"deleted {counted(len(deleted), 'archive')}"])


def demo(stand_in: bool = False, scheduler: str | None = None) -> Output:
    from pbsreset.private import demo as real
    from pbsreset.standin import demo

    if stand_in and scheduler:
        raise pbsreset.UsageError("--stand-in does not go with --scheduler")
    reasons = [] if stand_in else real.run(scheduler)
    if reasons is not None:
        demo.run(reasons)
    return Output({"ok": True}, [])


def version() -> Output:
    from importlib import metadata

    number = metadata.version("pbsreset")
    return Output({"ok": True, "version": number}, [f"pbsreset {number}"])


TARGET = {"scheduler", "server", "remote_command", "server_only", "timeout"}

COMMANDS: dict[str, tuple[Callable[..., Output], set[str]]] = {
    "status": (status, TARGET),
    "wait": (wait, TARGET | {"canary"}),
    "strategies": (strategies, set()),
    "baseline": (baseline, TARGET | {"action", "name", "file"}),
    "end": (end, TARGET | {"job", "how", "grace"}),
    "prune": (prune, TARGET | {"keep", "archive_dir"}),
    "demo": (demo, {"stand_in", "scheduler"}),
}
"""Every command but the reset itself, with the options that it takes."""
