"""The commands for jobs and reservations. A failure exits with the low byte of PBS's number."""

import json
import os
import re
import shlex
import sys
import time
from getopt import getopt

from pbsreset.standin.layout import SERVER, TICK_SECONDS
from pbsreset.standin.library import LOST, NO_HISTORY, Attributes, Change, Library

_QSUB_ATTRIBUTES = {
    "-N": "Job_Name",
    "-h": "Hold_Types",
    "-J": "array_indices_submitted",
    "-a": "Execution_Time",
    "-q": "queue",
    "-m": "Mail_Points",
}
_ASSIGNMENT = re.compile(r"""([\w.]+)\s*(?:([+-]?=)\s*(?:"([^"]*)"|'([^']*)'|([^,]*)))?""")


def assignments(text: str) -> list[Change]:
    """From `a=1, b += "x,y", c`. The operator of a bare name is empty."""
    return [(key, operator, "".join(value)) for key, operator, *value in _ASSIGNMENT.findall(text)]


def _full(name: str) -> str:
    return name if "." in name else f"{name}.{SERVER}"


def qsub(server: Library, words: list[str]) -> int:
    options, command = getopt(words, "fhN:J:a:q:m:l:v:W:o:e:j:k:r:S:")
    job = {"Job_Name": "STDIN", "Resource_List.ncpus": "1"}
    variables = {"PBS_O_WORKDIR": os.getcwd(), "PBS_O_PATH": os.environ.get("PATH", "")}
    for option, value in options:
        pairs = assignments(value)
        if option in _QSUB_ATTRIBUTES:
            job[_QSUB_ATTRIBUTES[option]] = value or "u"
        elif option == "-l":
            job |= {f"Resource_List.{key}": amount for key, _, amount in pairs}
        elif option == "-v":
            variables |= {key: text if given else os.environ[key] for key, given, text in pairs}
        elif option == "-W":
            job |= {key: text for key, _, text in pairs if key in ("block", "depend")}
    if "--" in words:
        job["_script"] = f"exec {shlex.join(command)}\n"
    else:
        with open(command[0] if command else 0, errors="surrogateescape") as script:
            job["_script"] = script.read()
    job["Resource_List.ncpus"] = str(int(job["Resource_List.ncpus"]))
    job["Variable_List"] = ",".join(map("=".join, variables.items()))
    name = server.request("submit", job | {"_variables": json.dumps(variables)})
    print(name, flush=True)
    while "block" in job:
        for status in server.request("exit_status", name):
            return 3 if status is None else int(status)
        time.sleep(TICK_SECONDS)
    return 0


def qselect(server: Library, words: list[str]) -> int:
    options = dict(getopt(words, "xTs:u:N:")[0])
    extend = "x" * ("-x" in options) + "t" * ("-T" in options)
    try:
        jobs = dict(server.statuses("job", "", [], extend))
    except OSError as error:
        if error.errno != NO_HISTORY:
            raise
        print(f"qselect: {error.strerror}", file=sys.stderr)
        return 0
    for name, job in jobs.items():
        if (
            job["job_state"] in options.get("-s", job["job_state"])
            and job["euser"] == options.get("-u", job["euser"])
            and job["Job_Name"] == options.get("-N", job["Job_Name"])
            and not ("-T" in options and "array" in job)
        ):
            print(name)
    return 0


def show(heading: str, row: Attributes, indent: str = "    ") -> None:
    print(heading, *(f"{indent}{key} = {value}" for key, value in row.items()), "", sep="\n")


def qstat(server: Library, words: list[str]) -> int:
    """Always as with -f. Without -w, a newline in a job's text is printed as it is."""
    pairs, names = getopt(words, "fwxtB")
    flags = "".join(option[1] for option, _ in pairs)
    kind, heading = ("server", "Server") if "B" in flags else ("job", "Job Id")
    newline = "\\n" if "w" in flags else "\n"
    for asked in list(map(_full, names)) or [""]:
        for name, row in server.statuses(kind, asked, [], flags):
            show(f"{heading}: {name}", {key: row[key].replace("\n", newline) for key in row})
    return 0


def qdel(server: Library, words: list[str]) -> int:
    options, names = getopt(words, "xW:")
    extend = "".join(value or "deletehist" for _, value in options)
    try:
        refusals = server.request("delete_list", list(map(_full, names)), extend)
    except OSError as error:
        if error.errno != LOST:
            raise
        return 0  # The real one does not notice that it has crashed the server.
    for name, _, message in refusals:
        print(f"qdel: {message} {name}", file=sys.stderr)
    return int(refusals[-1][1]) if refusals else 0


def qsig(server: Library, words: list[str]) -> int:
    options, names = getopt(words, "s:")
    for name in names:
        server.request("suspend", _full(name), {"suspend": True, "resume": False}[options[0][1]])
    return 0


def pbs_rsub(server: Library, words: list[str]) -> int:
    """A reservation is confirmed at once, and never begins."""
    options = dict(getopt(words, "R:E:D:r:l:I:N:")[0])
    attributes = {"Reserve_Name": options.get("-N", "NULL")}
    attributes["Variable_List"] = f"PBS_O_MAIL={os.environ.get('MAIL', '')}"
    attributes |= {"reserve_rrule": options["-r"]} if "-r" in options else {}
    print(server.request("reserve", attributes), "CONFIRMED" if "-I" in options else "UNCONFIRMED")
    return 0


def pbs_rstat(server: Library, words: list[str]) -> int:
    for name, row in server.statuses("reservation", "", [], ""):
        show(f"Resv ID: {name}", row, indent="")
    return 0


def pbs_rdel(server: Library, words: list[str]) -> int:
    for name in words:
        server.delete("reservation", _full(name), "")
    return 0
