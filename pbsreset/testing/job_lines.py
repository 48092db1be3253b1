"""Puts jobs into words: those that a test left, and those of a test that failed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from pbsreset.plugin.model import Job, job_number
from pbsreset.results import Report, counted

_MOST_JOBS, _MOST_LINES, _MOST_COMMANDS, _LONGEST_TEXT = 30, 10, 3, 160


class Process(NamedTuple):
    pid: int
    host: str | None
    """None for this one."""


def leaks(unfinished: Sequence[Job], processes: Mapping[str, Sequence[Process]]) -> list[str]:
    """A line for each job that is not on its way out, or that has ended but left processes."""
    lines = [
        _with(title(job), _commands(processes.get(job_number(job.id), [])))
        for job in unfinished
        if not job.ending
    ]
    listed = {job_number(name) for job in unfinished for name in (job.id, *job.parts)}
    return lines + [
        _with(f"processes of job {number}, which has ended", _commands(found))
        for number, found in processes.items()
        if number not in listed
    ]


def counts(report: Report) -> list[str]:
    numbers = {
        "job": report.jobs_removed,
        "reservation": report.reservations_removed,
        "process": report.processes_killed,
    }
    return [counted(number, noun) for noun, number in numbers.items() if number]


def first_few(lines: Sequence[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {rest:,} more"] if rest > 0 else list(lines)


def details(jobs: Sequence[Job]) -> list[str]:
    """A line for each of the newest jobs. Older ones may be earlier tests' finished jobs."""
    lines = [f"{len(jobs) - _MOST_JOBS} more, and:"] if jobs[_MOST_JOBS:] else []
    for job in jobs[-_MOST_JOBS:]:
        status = f", exit status {job.exit_status}" if job.exit_status else ""
        lines.append(_with(title(job) + status, [job.comment] if job.comment else []))
    return lines


def title(job: Job) -> str:
    about = ", ".join(filter(None, [_one_line(job.name), job.state]))
    named = f"{'reservation' if job.is_reservation else 'job'} {_one_line(job.id)}"
    return f"{named} ({about})" if about else named


def _with(title: str, texts: Sequence[str]) -> str:
    shown = list(dict.fromkeys(map(_one_line, texts)))[:_MOST_COMMANDS]
    return f"{title}: {'; '.join(shown)}" if shown else title


def _one_line(text: str) -> str:
    """A user's text, which must not break the line or drive the terminal."""
    plain = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    return plain if len(plain) <= _LONGEST_TEXT else f"{plain[:_LONGEST_TEXT]} ..."


def _commands(processes: Sequence[Process]) -> list[str]:
    """What they are running. Of those on other hosts, only the pids are known."""
    here = _innermost([pid for pid, host in processes if host is None])
    return here + [f"pid {pid} on {host}" for pid, host in processes if host]


def _innermost(pids: Sequence[int]) -> list[str]:
    """The command lines of these processes, without the shells that only wait for another."""
    commands, parents = {}, set()
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            commands[pid] = " ".join(process.cmdline()) or process.name()
            parents.add(process.ppid())
    return [command for pid, command in commands.items() if pid not in parents]
