"""Puts jobs into words: those that a test left, and those of a test that failed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import psutil

from pbsreset.core.installation import OpenInstallation
from pbsreset.plugin.model import Job, job_number
from pbsreset.plugin.scheduler import ListJobs

_MOST_JOBS, _MOST_COMMANDS, _LONGEST_TEXT = 30, 3, 160


def leaks(installation: OpenInstallation) -> list[str]:
    """A line for each job that is not on its way out, or that has ended but left processes."""
    assert isinstance(installation.scheduler, ListJobs)
    unfinished = [job for job in installation.scheduler.list_jobs() if not job.finished]
    commands = _commands(installation)
    lines = [
        _with(_title(job), commands.get(job_number(job.id), []))
        for job in unfinished
        if not job.ending
    ]
    listed = {job_number(job.id) for job in unfinished}
    return lines + [
        _with(f"processes of job {number}, which has ended", found)
        for number, found in commands.items()
        if number not in listed
    ]


def details(jobs: Sequence[Job]) -> list[str]:
    """Of the newest, since a scheduler may still list the finished jobs of earlier tests."""
    lines = [f"{len(jobs) - _MOST_JOBS} more, and:"] if jobs[_MOST_JOBS:] else []
    for job in jobs[-_MOST_JOBS:]:
        status = f", exit status {job.exit_status}" if job.exit_status else ""
        lines.append(_with(_title(job) + status, [job.comment] if job.comment else []))
    return lines


def _title(job: Job) -> str:
    about = ", ".join(filter(None, [_one_line(job.name), job.state]))
    title = f"{'reservation' if job.is_reservation else 'job'} {job.id}"
    return f"{title} ({about})" if about else title


def _with(title: str, texts: Sequence[str]) -> str:
    shown = list(dict.fromkeys(map(_one_line, texts)))[:_MOST_COMMANDS]
    return f"{title}: {'; '.join(shown)}" if shown else title


def _one_line(text: str) -> str:
    """A user's text, which must not break the line or drive the terminal."""
    plain = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    return plain if len(plain) <= _LONGEST_TEXT else f"{plain[:_LONGEST_TEXT]} ..."


def _commands(installation: OpenInstallation) -> dict[str, list[str]]:
    """What each job is running, by its number. Of other hosts, only the pids are known."""
    installation.processes.survey()
    found: dict[str, list[str]] = {}
    for host, marks in installation.processes.marks().items():
        for mark in marks:
            pids = [pid for pid, _ in mark.processes]
            is_here = host == installation.context.hosts.here
            for command in (
                _innermost(pids) if is_here else [f"pid {pid} on {host}" for pid in pids]
            ):
                found.setdefault(job_number(mark.job), []).append(command)
    return found


def _innermost(pids: Sequence[int]) -> list[str]:
    """The command lines of these processes, without the shells that only wait for another."""
    commands, parents = {}, set()
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            commands[pid] = " ".join(process.cmdline()) or process.name()
            parents.add(process.ppid())
    return [command for pid, command in commands.items() if pid not in parents]
