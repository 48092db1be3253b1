"""The steps that wipe and restore share. purge uses `kill` too."""

from pbsreset.plugin import Rebuild, Step, StepContext


def around(replacement: Step) -> tuple[Step, ...]:
    return (
        Step("archive the configuration", StepContext.archive_configuration),
        Step("record each job's processes", StepContext.record_processes),
        Step("stop the daemons", lambda context: context.capability(Rebuild).stop()),
        Step("kill the jobs' processes", kill),
        Step("archive the logs", StepContext.archive_logs),
        replacement,
        Step("start the daemons", lambda context: context.capability(Rebuild).start()),
    )


def kill(context: StepContext) -> None:
    # Record the processes again, since jobs could start until the daemons had stopped.
    context.record_processes()
    context.kill_processes()
