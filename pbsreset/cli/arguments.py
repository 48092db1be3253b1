"""The command's grammar."""

import argparse
from argparse import SUPPRESS, ArgumentParser
from typing import Any, NoReturn

from pbsreset.cli import private, ptl, typos
from pbsreset.errors import UsageError
from pbsreset.plugin.model import DEFAULT_TIMEOUT
from pbsreset.plugin.scheduler import ENDINGS

_DESCRIPTION = """\
Put a test batch scheduler back to a known state, then verify that no job or
job process is left and that the daemons are healthy."""

_EXAMPLES = """\
examples:
  pbsreset                        remove all jobs, keep the configuration
  pbsreset --dry-run              show the strategy and its steps
  pbsreset --user alice           remove only alice's jobs
  pbsreset --no-preserve-state    go back to the defaults
  pbsreset baseline save site     record the configuration ...
  pbsreset --baseline site        ... and come back to it
  pbsreset wait --canary          block until a real job runs
  pbsreset private -- pytest      give the tests a scheduler of their own
  pbsreset ptl -- -t SmokeTest    run OpenPBS's own tests on throw-away hosts
  pbsreset demo                   try it on a private scheduler, or a stand-in

exit codes: 0 verified, 1 failed or unhealthy, 2 usage, 3 refused with nothing changed"""


class _Parser(ArgumentParser):
    """An option that was not given is absent, so the library's own defaults apply."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _folder(text: str) -> str:
    """Reject an empty path, or an unset shell variable would mean the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _add_output(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--json", action="store_true", help="print one JSON object, on failure too")
    parser.add_argument(
        "--verbose", "-v", action="store_true", help="show each command, request and wait"
    )
    return parser


def _add_target(parser: ArgumentParser) -> ArgumentParser:
    add = _add_output(parser).add_argument
    add("--scheduler", metavar="NAME", help="needed only when several are installed")
    add("--server", metavar="NAME", help="name the server, to allow what may be production")
    add(
        "--remote-command",
        metavar="PREFIX",
        help="reach other hosts with this instead of ssh, as in 'docker exec -i {host}'; or none",
    )
    add("--server-only", action="store_true", help="reach no other host, and trust the server")
    add("--sudo", action="store_true", help="run as root through `sudo -n`")
    add("--timeout", metavar="SECONDS", type=float, help=f"default {DEFAULT_TIMEOUT:g}")
    return parser


def _add_reset(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--strategy", metavar="NAME", help="auto (default), qdel, fast-kill, wipe, restore, ...")
    end_state = parser.add_mutually_exclusive_group().add_argument
    end_state("--preserve-state", action="store_true", help="keep the configuration (default)")
    end_state(
        "--no-preserve-state",
        dest="preserve_state",
        action="store_false",
        help="go back to the defaults",
    )
    end_state("--baseline", metavar="NAME", help="go back to a saved baseline")
    add("--user", metavar="NAME", help="only this user's jobs; your own need no root")
    add("--only", metavar="KIND", help="only jobs, or only reservations and the jobs in them")
    add("--threshold", metavar="N", type=int, help="auto uses qdel up to N jobs (default 100)")
    add("--kill-rate", metavar="N", type=float, help="kill at most N jobs a second")
    add("--archive-dir", metavar="DIR", type=_folder, help="where wipe and restore put the logs")
    add("--canary", action="store_true", help="finish by running a real job")
    add("--dry-run", action="store_true", help="print the steps, and change nothing")
    add("--yes", "-y", action="store_true", help="do not ask on a terminal")


def parse(words: list[str]) -> dict[str, Any]:
    parser = _Parser(
        prog="pbsreset",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_reset(parser)
    _add_target(parser)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", title="other commands", metavar="[COMMAND]")

    def command(group: Any, name: str, purpose: str) -> ArgumentParser:
        added: ArgumentParser = group.add_parser(name, help=purpose, description=purpose)
        return added

    _add_target(command(commands, "status", "what is there, what is unhealthy, and why"))
    wait = _add_target(command(commands, "wait", "block until healthy"))
    wait.add_argument("--canary", action="store_true", help="and until a real job has run")
    _add_output(command(commands, "strategies", "the installed strategies, and what each destroys"))
    purpose = "make a running job of a private Slurm end in a chosen way"
    add = _add_target(command(commands, "end", purpose)).add_argument
    add("job", metavar="JOB", help="its id, as squeue shows it")
    add("--as", dest="how", metavar="END", required=True, help=", ".join(ENDINGS))
    add("--grace", metavar="SECONDS", type=float, help="from SIGTERM to SIGKILL (default 1)")
    baseline = command(commands, "baseline", "save, diff, export, import, delete or list baselines")
    actions = baseline.add_subparsers(dest="action", required=True)
    for action, purpose in {
        "save": "record the configuration; jobs are left alone",
        "diff": "show the drift; exit 1 if there is any",
        "delete": "forget a baseline",
    }.items():
        _add_target(command(actions, action, purpose)).add_argument("name", metavar="NAME")
    for action, purpose in {
        "export": "write a baseline as a short text file that suits any host",
        "import": "make such a file a baseline here; nothing else changes",
    }.items():
        add = _add_target(command(actions, action, purpose)).add_argument
        add("name", metavar="NAME")
        add("file", metavar="FILE", type=_folder)
    _add_target(command(actions, "list", "name the saved baselines"))
    prune = _add_target(command(commands, "prune", "delete old log archives"))
    prune.add_argument("--keep", metavar="N", type=int, required=True, help="how many to keep")
    prune.add_argument("--archive-dir", metavar="DIR", type=_folder, help="if not the default")
    purpose = "run a command beside a scheduler of its own"
    private.add_options(_add_output(command(commands, "private", purpose)), _folder)
    purpose = "run PTL, OpenPBS's test framework, on isolated hosts"
    ptl.add_options(_add_output(command(commands, "ptl", purpose)), _folder)
    demo = command(commands, "demo", "a whole reset on a private scheduler, or else on a stand-in")
    demo.add_argument("--scheduler", metavar="NAME", help="only on this real one")
    demo.add_argument("--stand-in", action="store_true", help="needs no scheduler and no root")
    try:
        parsed = parser.parse_args(words)
    except UsageError as error:
        raise UsageError(typos.first_unknown(parser, words) or str(error)) from None
    return {name: value for name, value in vars(parsed).items() if value is not None}
