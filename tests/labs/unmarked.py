"""Runs the command as on a machine's own scheduler, which a test's throw-away one is not.

The first argument is how many minutes later than now the production guard takes it to be.
"""

import sys
import time
from types import SimpleNamespace

from pbsreset.__main__ import main
from pbsreset.core import enclosing, guards
from pbsreset.plugin import SiteFacts


def command(lab, minutes=0):
    """A stand-in for `lab.command`."""
    return lambda *words, **_: [
        *(sys.executable, "-I", __file__, str(minutes)),
        *(*words, "--scheduler", lab.scheduler),
    ]


if __name__ == "__main__":
    seconds = 60 * int(sys.argv.pop(1))
    guards.time = SimpleNamespace(time=lambda: time.time() + seconds)
    SiteFacts.is_private = False
    # It would find that what the environment names is not the private scheduler.
    enclosing.Enclosing.check = lambda *_: None
    sys.exit(main())
