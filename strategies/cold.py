"""The steps that wipe and restore share."""

from pbsreset.plugin import Rebuild, Run, Step


def around(replacement: Step) -> tuple[Step, ...]:
    return (
        Step("archive the configuration", Run.archive_configuration),
        Step("note each job's processes", Run.note_processes),
        Step("stop the daemons", lambda run: run.capability(Rebuild).stop()),
        Step("kill the jobs' processes", _kill),
        Step("archive the logs", Run.archive_logs),
        replacement,
        Step("start the daemons", lambda run: run.capability(Rebuild).start()),
    )


def _kill(run: Run) -> None:
    # Jobs went on starting until the daemons stopped.
    run.note_processes()
    run.kill_processes()
