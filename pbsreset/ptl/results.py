"""A run's results, as pbs_benchpress's own JSON and as JUnit XML."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pbsreset.errors import UsageError
from pbsreset.ptl.account import Account

CHANNEL_VARIABLE = "PBSRESET_PTL_CHANNEL"
REVERT_VARIABLE = "PBSRESET_PTL_REVERT"
OWN_RESULTS = "/run/ptl-results.json"
"""On an isolated host, where pbs_benchpress writes."""
FORMAT = 1
"""Of what pbsreset adds to PTL's format, under additional_data."""
KEPT_OPTIONS = ("hosts", "drop_in", "timeout", "stock_timing")
"""The options that bear on verdicts, and so are saved with the results."""
FAILURES = ("FAIL", "ERROR", "TIMEDOUT")
NOT_RUN = "not run"
SET_UP, TEAR_DOWN, LOAD = "setUpClass", "tearDownClass", "load"
"""Steps that have a record, like a test, only when they do not pass. LOAD may be a file's."""
_COUNTS = {
    "PASS": "succeeded",
    "FAIL": "failed",
    "ERROR": "errors",
    "SKIP": "skipped",
    "TIMEDOUT": "timedout",
}
_JUNIT = {"FAIL": "failure", "ERROR": "error", "TIMEDOUT": "error", "SKIP": "skipped"}
_UNKNOWN_SUITE = {"module": "", "file": "", "docstring": ""}
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# Each digest that shards must share, and what a shard that differs in it had.
_TESTED = {
    "sources": "other sources of the tests",
    "parameters": "another --param-file",
    "openpbs": "another build of OpenPBS",
    "ptl": "another PTL",
    "plan": "another times.json, or other tests to split,",
}
# All of PTL's tests together make a file of about 3 MB.
_LARGEST_BYTES = 200_000_000

Test = tuple[str, str]
"""The names of a class and of a test."""


def own_case(status: str, why: str, began: float) -> dict[str, Any]:
    """A record like PTL's, for a test of which PTL could not write one."""
    start, end = datetime.fromtimestamp(began), datetime.now()
    result = {"status": status, "status_data": why, "duration": str(end - start)}
    result |= {"start_time": str(start), "end_time": str(end)}
    return {"docstring": "", "requirements": {}, "results": {"1": {**result, "measurements": []}}}


def status_of(case: dict[str, Any]) -> str:
    return str(case["results"]["1"]["status"])


def reason_of(case: dict[str, Any]) -> str:
    return str(case["results"]["1"]["status_data"])


def seconds_of(case: dict[str, Any]) -> float:
    days, clock = re.findall(r"(?:(\d+) days?, )?([\d:.]+)$", case["results"]["1"]["duration"])[0]
    parts = reversed(clock.split(":"))
    seconds = sum(float(part) * 60**place for place, part in enumerate(parts))
    return timedelta(days=int(days or 0), seconds=seconds).total_seconds()


@dataclass(frozen=True)
class Cause:
    """Why a test failed, and where."""

    message: str
    places: Sequence[tuple[str, int, str]] = ()
    """Each a file, a line's number and the statement there. The innermost is last."""

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


@dataclass
class Results:
    chosen: list[Test]
    run: dict[str, Any]
    """What pbsreset adds: how the run was asked for, and what it left to other runs."""
    cases: dict[Test, dict[str, Any]] = field(default_factory=dict)
    suites: dict[str, dict[str, Any]] = field(default_factory=dict)
    averages: dict[Test, list[Any]] = field(default_factory=dict)
    head: dict[str, Any] = field(default_factory=dict)
    causes: dict[Test, Cause] = field(default_factory=dict)
    account: Account = field(default_factory=Account)
    began: datetime = field(default_factory=datetime.now)
    ended: datetime | None = None

    def add(self, test: Test, ended: Mapping[str, Any]) -> None:
        """Take in the agent's message about a test, of which only `case` must be there."""
        self.cases[test], self.averages[test] = ended["case"], ended.get("averages", [])
        if ended.get("suite"):
            self.suites[test[0]] = ended["suite"]
        if ended.get("cause"):
            self.causes[test] = Cause(**ended["cause"])
        head = ended.get("head", {})
        added = {**self.head.get("additional_data", {}), **head.get("additional_data", {})}
        self.head = {**self.head, **head, "additional_data": added}
        self.account.add(ended.get("account", {}))

    def cause_of(self, test: Test) -> Cause:
        return self.causes.get(test) or Cause(
            last_line(reason_of(self.cases[test])) if test in self.cases else NOT_RUN
        )

    @property
    def seconds(self) -> float:
        return ((self.ended or datetime.now()) - self.began).total_seconds()

    @property
    def failures(self) -> list[Test]:
        return sorted(test for test, case in self.cases.items() if status_of(case) in FAILURES)

    @property
    def not_run(self) -> list[Test]:
        return [test for test in self.chosen if test not in self.cases]

    def counts(self) -> dict[str, int]:
        found = Counter(map(status_of, self.cases.values()))
        return {"run": len(self.cases), **{word: found[key] for key, word in _COUNTS.items()}}

    def as_json(self) -> str:
        suites: dict[str, Any] = {}
        averages: dict[str, Any] = {}
        for (suite, test), case in sorted(self.cases.items()):
            suites.setdefault(suite, {**self.suites.get(suite, _UNKNOWN_SUITE), "testcases": {}})
            suites[suite]["testcases"][test] = case
            tests = averages.setdefault(suite, {"testcases": {}})["testcases"]
            tests[test] = self.averages.get((suite, test), [])
        failures = {
            "tests_with_failures": [test for _, test in self.failures],
            "test_suites_with_failures": sorted({suite for suite, _ in self.failures}),
        }
        now = self.ended or datetime.now()
        start, end, duration = map(str, (self.began, now, now - self.began))
        summary = {"test_start_time": start, "test_end_time": end, "tests_duration": duration}
        ours = {
            "format": FORMAT,
            **self.run,
            "not_run": self.not_run,
            "account": asdict(self.account),
            "causes": {".".join(test): asdict(cause) for test, cause in self.causes.items()},
        }
        document = {
            "user": "root",
            "product_version": "unknown",
            "test_conf": {},
            "machine_info": {},
            **self.head,
            "command": " ".join(["pbs_benchpress", *self.run["arguments"]]),
            "run_id": str(int(self.began.timestamp())),
            "testsuites": suites,
            "additional_data": {**self.head.get("additional_data", {}), "pbsreset": ours},
            "test_summary": {"1": {"result_summary": self.counts(), **summary, **failures}},
            "avg_measurements": {"testsuites": averages},
            "result": {**failures, "start": start, "end": end, "duration": duration},
        }
        return json.dumps(document, indent=2) + "\n"

    def as_junit(self) -> bytes:
        root, suites = ElementTree.Element("testsuites"), {}
        for suite, test in sorted({*self.cases, *self.chosen}):
            if suite not in suites:
                suites[suite] = ElementTree.SubElement(root, "testsuite", name=_xml(suite))
            case = self.cases.get((suite, test)) or own_case("SKIP", NOT_RUN, _now())
            names = {"classname": _xml(suite), "name": _xml(test)}
            time = f"{seconds_of(case):.3f}"
            element = ElementTree.SubElement(suites[suite], "testcase", names, time=time)
            if tag := _JUNIT.get(status_of(case)):
                text = _xml(reason_of(case))
                problem = ElementTree.SubElement(element, tag, type=status_of(case))
                problem.set("message", _xml(self.cause_of((suite, test)).headline))
                problem.text = text
        totals = {"tests": "testcase", "failures": "failure", "errors": "error"}
        for element in (root, *suites.values()):
            for name, tag in {**totals, "skipped": "skipped"}.items():
                element.set(name, str(len(list(element.iter(tag)))))
            seconds = sum(float(case.attrib["time"]) for case in element.iter("testcase"))
            element.set("time", f"{seconds:.3f}")
        ElementTree.indent(root)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _now() -> float:
    return datetime.now().timestamp()


def _xml(text: str) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Saved:
    """What is read from a file of results, be it pbsreset's or pbs_benchpress's own."""

    verdicts: dict[Test, str]
    drop_in: bool
    arguments: list[str]
    """They choose all tests with a verdict, and the postponed ones."""
    hosts: int | None
    timeout: float | None = None
    stock_timing: bool = False
    postponed: frozenset[Test] = frozenset()
    """What failed or did not run before this run, whose arguments left it out."""
    shard: dict[str, Any] | None = None
    """Its `name`, K/N, its `own` tests, the `others`' tests, and digests of what it `tested`."""


def _step(name: str, names: Collection[str]) -> str:
    """Correct pbs_benchpress's name for a class's fixture: after a test, it was the tear-down."""
    if name not in (SET_UP, "<unknown>"):
        return name
    return TEAR_DOWN if len(names) > 1 else SET_UP


@contextmanager
def _reading(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file's JSON, and pbsreset's part of it. Whatever the block trips over is its fault."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
        if len(content) > _LARGEST_BYTES:
            raise UsageError(f"{path} is too large for PTL's results: over 200 MB")
        document = json.loads(content)
        ours = document.get("additional_data", {}).get("pbsreset", {})
        if ours.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{path} has format {ours['format']!r}; upgrade pbsreset")
        yield document, ours
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} does not hold PTL's results as JSON: {error!r}") from None


def read(path: Path) -> Saved:
    with _reading(path) as (document, ours):
        verdicts = {(str(suite), str(test)): NOT_RUN for suite, test in ours.get("not_run", ())}
        for suite, entry in document["testsuites"].items():
            found = {test: status_of(one) for test, one in entry["testcases"].items()}
            verdicts |= {
                (suite, test if ours else _step(test, found)): found[test] for test in found
            }
        later = ours.get("postponed", {})
        return Saved(
            verdicts,
            drop_in=bool(ours.get("drop_in", "=DropIn" in document["command"])),
            arguments=list(map(str, later.get("arguments", ours.get("arguments", ())))),
            hosts=int(ours.get("hosts") or 0) or None,
            timeout=float(ours.get("timeout") or 0) or None,
            stock_timing=bool(ours.get("stock_timing")),
            postponed=frozenset((str(suite), str(test)) for suite, test in later.get("tests", ())),
            shard=ours.get("shard"),
        )


def merged(paths: Sequence[Path]) -> Results:
    """The shards' results as one run's. A test that no shard has taken counts as not run."""
    whole: Results | None = None
    own, others, first_count = set[Test](), set[Test](), ""
    tested, starts = dict[Path, dict[str, str]](), dict[Path, datetime]()
    for path in paths:
        with _reading(path) as (document, ours):
            if "shard" not in ours:
                raise UsageError(f"{path} is not from a run with --shard")
            asked = {key: ours.get(key) for key in ("arguments", *KEPT_OPTIONS)}
            began, ended = (
                datetime.fromisoformat(document["result"][key]) for key in ("start", "end")
            )
            whole = whole or Results([], asked, began=began)
            if asked != whole.run:
                raise UsageError(f"{path} is from a run with other arguments than {paths[0]}")
            # A run with fewer shards leaves the last folders of the one before, with old verdicts.
            count = ours["shard"]["name"].partition("/")[2]
            first_count = first_count or count
            if count != first_count:
                raise UsageError(
                    f"{path} is from a run with {count} shards, and {paths[0]} from one with "
                    f"{first_count}; leave out the folders of the earlier run"
                )
            tested[path] = {key: str(ours["shard"]["tested"][key]) for key in _TESTED}
            starts[path] = began
            whole.began, whole.ended = min(began, whole.began), max(ended, whole.ended or ended)
            own |= {(suite, test) for suite, test in ours["shard"]["own"]}
            others |= {(suite, test) for suite, test in ours["shard"]["others"]}
            whole.chosen += [(suite, test) for suite, test in ours["not_run"]]
            _add_shard(whole, document, ours)
    assert whole
    _check_same_subject(tested, newest=max(starts, key=starts.__getitem__))
    whole.chosen = sorted({*whole.chosen, *(own & whole.cases.keys()), *(others - own)})
    return whole


def _check_same_subject(tested: Mapping[Path, Mapping[str, str]], newest: Path) -> None:
    """A task that never started leaves its folder of an earlier run, with that run's verdicts."""
    for key, difference in _TESTED.items():
        if stale := [
            str(path.parent) for path in tested if tested[path][key] != tested[newest][key]
        ]:
            raise UsageError(
                f"{', '.join(stale)} had {difference} than {newest.parent}; "
                "run each such shard again, or leave its folder out"
            )


def _add_shard(whole: Results, document: Any, ours: Any) -> None:
    whole.account.add(ours["account"])
    for suite, entry in document["testsuites"].items():
        for name, case in entry.pop("testcases").items():
            # A shard that was run twice may have two folders. A failure in either counts.
            if (suite, name) not in whole.cases or status_of(case) in FAILURES:
                ended = {
                    "case": case,
                    "suite": entry,
                    "cause": ours["causes"].get(f"{suite}.{name}"),
                }
                averages = document["avg_measurements"]["testsuites"][suite]["testcases"][name]
                whole.add((suite, name), {**ended, "averages": averages, "head": document})


def narrow_to_failed(results: Results, earlier: Saved, files: Mapping[str, str]) -> None:
    """Keep the chosen tests that failed or did not run in `earlier`, and note the rest.

    `files` maps each class to its file.
    """
    owed = {test for test, verdict in earlier.verdicts.items() if verdict in (*FAILURES, NOT_RUN)}
    owed |= earlier.postponed
    unloaded = [name for name, step in owed if step == LOAD]
    results.chosen = [
        test
        for test in results.chosen
        if owed & {test, (test[0], TEAR_DOWN)} or _is_among(test, files, unloaded)
    ]
    fixtures = {(suite, step) for suite, _ in results.chosen for step in (SET_UP, TEAR_DOWN)}
    left = owed - {*results.chosen, *results.cases, *fixtures}
    # Forget what the same arguments no longer choose: it was removed or renamed.
    if left and results.run["arguments"] != earlier.arguments:
        results.run["postponed"] = {"arguments": earlier.arguments, "tests": sorted(left)}


def _is_among(test: Test, files: Mapping[str, str], names: Sequence[str]) -> bool:
    """Each name is that of a class, a file or a package's folder."""
    return any(name == test[0] or Path(files[test[0]]).is_relative_to(name) for name in names)
