"""Odd callers. Each gives the Python that runs in the process which then becomes pbsreset."""

from tests.faults.test_restarts import may_lower_niceness
from tests.seeded.oddity import Catalogue

CALLERS = Catalogue()
_PREAMBLES = {
    "far-time-zone": "os.environ['TZ'] = 'JST-9'",
    "ascii-locale": "os.environ.update(LC_ALL='C', PYTHONCOERCECLOCALE='0', PYTHONUTF8='0')",
    "secretive-umask": "os.umask(0o077)",
    "generous-umask": "os.umask(0)",
    "few-files": "soft(resource.RLIMIT_NOFILE, 64)",
    "little-cpu-time": "soft(resource.RLIMIT_CPU, 100)",
    "one-cpu": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "ignored-signals": "[signal.signal(n, signal.SIG_IGN) for n in (1, 3, 13)]",
    "ignored-children": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "blocked-signals": "signal.pthread_sigmask(signal.SIG_BLOCK, [1, 14, 17])",
    "no-standard-input": "os.close(0)",
    "deleted-folder": "os.chdir(tempfile.mkdtemp()); os.rmdir(os.getcwd())",
    "private-folder": "os.mkdir(f'private{os.getpid()}', 0o700); os.chdir(f'private{os.getpid()}')",
    "stray-variables": "os.environ.update(PGPORT='1', PGDATA='/none', TMPDIR='/none', IFS='e')",
}
for _name, _text in _PREAMBLES.items():
    CALLERS.add(name=_name)(lambda lab, text=_text: text)


@CALLERS.add()
def low_priority(lab):
    return "os.nice(5)" if may_lower_niceness() else ""


@CALLERS.add("openpbs")
def empty_environment(lab):
    kept = {*lab.environment, "PBS_CONF_FILE", "PBSRESET_STATE_DIR", "TZ"} - {"PATH"}
    return f"[os.environ.pop(name) for name in os.environ.keys() - {kept!r}]"


def command_of(lab, callers, words):
    lines = [
        "import os, resource, signal, sys, tempfile",
        "soft = lambda kind, to: resource.setrlimit(kind, (to, resource.getrlimit(kind)[1]))",
        # Change to a folder that has been deleted last, since nothing can be made in it.
        *(one.apply(lab) for one in sorted(callers, key=lambda one: one.name == "deleted-folder")),
        "os.execv(sys.argv[1], sys.argv[1:])",
    ]
    return [words[0], "-c", "\n".join(lines), *words]
