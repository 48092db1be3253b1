"""The parts of `pbsreset ptl` that need no PTL and no host."""

import json
import shutil
import time
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest

from pbsreset import Refused, UsageError
from pbsreset.cli.ptl import ptl
from pbsreset.ptl import arguments, folder, resets, results
from pbsreset.ptl.account import Account
from pbsreset.toolkit.onhost import procfs


def finished(verdicts, drop_in=True, why="", not_run=()):
    cases = {tuple(name.split(".")): status for name, status in verdicts.items()}
    return results.Results(
        chosen=[*cases, *not_run],
        run={"arguments": ["-t", "A"], "hosts": 2, "drop_in": drop_in},
        cases={test: results.own_case(status, why, time.time()) for test, status in cases.items()},
        suites={suite: {} for suite, _ in cases},
    )


def saved(path, *given, **named):
    with folder.opened(path) as kept:
        kept.write(finished(*given, **named))
    return str(path)


def test_the_choice_of_tests_is_kept_apart_from_how_they_run():
    found = arguments.parse(
        ["-tA,B.test_c", "--tags=smoke", "-l", "DEBUG", "-p", "x=1", "--user-plugins", "m=P"]
    )
    assert found.choosing == ["-t", "A,B.test_c", "--tags", "smoke"]
    words = found.for_a_run(["ours=Q"], ["moms=one:two"])
    assert words[:4] == ["-l", "DEBUG", "-p", "x=1,moms=one:two"]
    assert words[-1] == "--user-plugins=m=P,ours=Q"
    assert "mom=two" in arguments.parse(["-p", "mom=two"]).for_a_run([], ["moms=one:two"])


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["SmokeTest"], "-t NAME"),
        (["--db-name=x"], "--results"),
        (["--timeout=3"], "before the --"),
        (["--tag-s=x"], "--tag-s"),
        (["-t"], "requires argument"),
        (["--cumulative-tc-failure-threshold=many"], "whole number"),
        (["--tc-failure-threshold=-1"], "whole number"),
        (["--eval-tags", "a ("], "Python expression"),
        (["-f", f"{__file__},missing.py"], "no file 'missing.py'"),
        (["-g", "missing"], "-g: 'missing'"),
        (["-g", "/"], "-g: '/'"),
        (["--param-file", "missing"], "--param-file: 'missing'"),
        (["--log-conf", "missing"], "--log-conf: 'missing'"),
        (["-t", "A,A.b.c"], "'A.b.c' is not"),
        (["--exclude", "A.b.c"], "'A.b.c' is not"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_named(words, named):
    with pytest.raises(UsageError, match=named):
        arguments.parse(words)


def test_results_are_read_back_and_times_outlast_the_run(tmp_path):
    saved(tmp_path, {"A.a": "PASS"})
    saved(tmp_path, {"B.b": "FAIL"}, not_run=[("B", "c")])
    verdicts = {("B", "b"): "FAIL", ("B", "c"): "not run"}
    assert results.read(tmp_path / folder.RESULTS) == results.Saved(verdicts, True, ["-t", "A"], 2)
    assert sorted(folder.Folder(tmp_path).times) == ["A.a", "B.b"]


def test_junit_holds_any_text_and_counts_each_kind():
    verdicts = {"A.a": "PASS", "A.b": "FAIL", "B.a": "TIMEDOUT", "B.b": "SKIP"}
    run = finished(verdicts, why="first\n<&\x1b\0 \udcff", not_run=[("B", "c")])
    root = ElementTree.fromstring(run.as_junit())
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == list("5112")
    assert root.find(".//failure").get("message") == r"<&\x1b\x00 \udcff"


def test_a_folder_of_other_files_or_of_another_run_is_refused(tmp_path):
    with folder.opened(tmp_path), pytest.raises(Refused, match="another run"):
        saved(tmp_path, {})
    (tmp_path / "failed").mkdir()
    with pytest.raises(Refused, match="other files"):
        saved(tmp_path, {})


def test_a_difference_stands_until_ptl_alone_has_had_that_verdict_too(tmp_path):
    alone = saved(tmp_path / "1", {"A.a": "PASS", "A.b": "PASS", "B.a": "PASS"}, drop_in=False)
    ours = saved(tmp_path / "2", {"A.a": "PASS", "A.b": "FAIL"}, not_run=[("B", "a")])
    fields, lines = ptl(compare=[ours, alone])
    assert (fields["ok"], fields["same"], fields["on_one_side"]) == (False, 1, ["B.a"])
    assert "differs: A.b: PASS under PTL alone; FAIL with the drop-in" in lines
    again = saved(tmp_path / "3", {"A.b": "FAIL"}, drop_in=False)
    fields, _ = ptl(compare=[ours, alone, again])
    assert (fields["ok"], list(fields["varying"])) == (True, ["A.b"])


@pytest.mark.parametrize(
    ("broken", "not_run"),
    [({"B.setUpClass": "ERROR"}, [("B", "a")]), ({"B.tearDownClass": "ERROR", "B.a": "PASS"}, [])],
)
def test_a_fixture_that_fails_on_one_side_only_differs(tmp_path, broken, not_run):
    alone = saved(tmp_path / "1", {"A.a": "PASS", "B.a": "PASS"}, drop_in=False)
    ours = saved(tmp_path / "2", {"A.a": "PASS", **broken}, not_run=not_run)
    fields, lines = ptl(compare=[alone, ours])
    assert (fields["ok"], lines[-1]) == (False, "to run their classes again: -t B")
    again = saved(tmp_path / "3", broken, drop_in=False, not_run=not_run)
    assert ptl(compare=[alone, ours, again]).fields["ok"]


def test_a_tear_down_that_ptl_calls_a_set_up_compares_as_a_tear_down(tmp_path):
    document = json.loads(finished({"A.a": "PASS", "A.setUpClass": "ERROR"}).as_json())
    (tmp_path / "own").write_text(json.dumps({**document, "additional_data": {}}))
    ours = saved(tmp_path / "2", {"A.a": "PASS", "A.tearDownClass": "ERROR"})
    fields, _ = ptl(compare=[str(tmp_path / "own"), ours])
    assert (fields["ok"], fields["same"]) == (True, 2)


def run_failed(path, names, words=None):
    """Pass all that --failed picks from the names. Returns the picked ones."""
    earlier = results.read(path / folder.RESULTS)
    run = results.Results(
        [tuple(name.split(".")) for name in names], {"arguments": words or earlier.arguments}
    )
    results.narrow_to_failed(
        run, earlier, {suite: f"/{suite.lower()}/tests" for suite, _ in run.chosen}
    )
    run.cases = {test: results.own_case("PASS", "", time.time()) for test in run.chosen}
    folder.Folder(path).write(run)
    return list(map(".".join, run.chosen))


def test_failed_keeps_what_narrower_arguments_leave_out(tmp_path):
    saved(tmp_path, {"A.a": "FAIL", "A.b": "FAIL", "A.c": "PASS"}, not_run=[("A", "d")])
    assert run_failed(tmp_path, ["A.a"], ["-t", "A.a"]) == ["A.a"]
    assert run_failed(tmp_path, ["A.b"], ["-t", "A.b"]) == ["A.b"]
    assert results.read(tmp_path / folder.RESULTS).arguments == ["-t", "A"]
    assert run_failed(tmp_path, ["A.a", "A.b", "A.c", "A.d"]) == ["A.d"]
    assert run_failed(tmp_path, ["A.a", "A.b", "A.c", "A.d"]) == []


@pytest.mark.parametrize("step", ["A.tearDownClass", "A.load", "/a/tests.load", "/a.load"])
def test_failed_runs_all_tests_behind_a_step_that_failed(tmp_path, step):
    saved(tmp_path, {step: "ERROR", "B.a": "PASS"})
    assert run_failed(tmp_path, ["A.a", "A.b", "B.a"]) == ["A.a", "A.b"]


def test_a_folder_of_version_1_0_opens_whole(tmp_path):
    old = shutil.copytree(Path(__file__).with_name("results-1"), tmp_path / "old")
    times = folder.Folder(old).times
    assert (len(times), times["TestUnready.setUpClass"]) == (7, 10.744086)
    new = saved(tmp_path / "new", {"TestMany.test_0": "PASS"}, drop_in=False)
    assert ptl(compare=[new, str(old)]).fields["differing"] == {
        "TestMany.test_0": (["PASS"], ["FAIL"])
    }
    owed = ["TestMany.test_0", "TestUnready.test_never_runs", "TestUntidy.test_1_passes"]
    assert run_failed(old, ["TestDemanding.test_1_passes", *owed]) == owed
    assert folder.Folder(old).times.keys() > times.keys()


def shard(path, verdicts, others, arguments=("-t", "A"), name="1/2", **tested):
    run = finished(verdicts, why="why")
    tested = dict.fromkeys(["sources", "parameters", "openpbs", "ptl", "plan"], "same") | tested
    place = {"name": name, "own": run.chosen, "others": [one.split(".") for one in others]}
    run.run |= {"arguments": list(arguments), "timeout": None, "shard": place | {"tested": tested}}
    with folder.opened(path) as kept:
        kept.write(run)
        for test in run.failures:
            kept.logs_of(test).mkdir(parents=True)
            (kept.logs_of(test) / "ptl.log").write_text("its log")
    return str(path)


def test_merged_shards_are_one_run_with_its_logs_and_times(tmp_path):
    shards = [
        shard(tmp_path / "1", {"A.a": "PASS"}, ["A.b", "B.a"]),
        shard(tmp_path / "2", {"A.b": "FAIL", "B.a": "SKIP"}, ["A.a"]),
    ]
    whole = tmp_path / "whole"
    fields, _ = ptl(merge=shards, results=str(whole))
    assert (fields["counts"]["run"], fields["failures"], fields["error"]) == (3, ["A.b"], None)
    assert (whole / "failed/A.b/ptl.log").read_text() == "its log"
    assert ElementTree.parse(whole / folder.JUNIT).getroot().get("tests") == "3"
    assert sorted(folder.Folder(whole).times) == ["A.a", "A.b", "B.a"]
    assert run_failed(whole, ["A.a", "A.b", "B.a"]) == ["A.b"]


def test_a_merge_that_lacks_a_shard_fails(tmp_path):
    shards = [shard(tmp_path / "1", {"A.a": "PASS"}, ["A.b"])]
    fields, _ = ptl(merge=shards, results=str(tmp_path / "whole"))
    assert (fields["ok"], fields["not_run"]) == (False, ["A.b"])
    # The missing shard can still be run, and is split as the first was.
    assert folder.Folder(tmp_path / "whole").times == {}


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("sources", "other sources"),
        ("parameters", "--param-file"),
        ("openpbs", "build of OpenPBS"),
        ("ptl", "another PTL"),
        ("plan", "times.json"),
    ],
)
def test_a_shard_of_an_earlier_run_is_named_and_nothing_is_merged(tmp_path, key, named):
    stale = shard(tmp_path / "1", {"A.a": "PASS"}, ["A.b"], **{key: "earlier"})
    fresh = shard(tmp_path / "2", {"A.b": "PASS"}, ["A.a"], name="2/2")
    for shards in ([stale, fresh], [fresh, stale]):
        with pytest.raises(UsageError, match=f"^{stale} had .*{named}.* than {fresh};"):
            ptl(merge=shards, results=str(tmp_path / "whole"))
    assert not (tmp_path / "whole").exists()


def test_a_shard_that_could_not_begin_does_not_pass_for_its_earlier_run(tmp_path, monkeypatch):
    earlier = shard(tmp_path / "1", {"A.a": "PASS"}, [], name="1/1")
    monkeypatch.setattr("pbsreset.ptl.run.Ptl", Mock(side_effect=Refused("PTL is not installed")))
    with pytest.raises(Refused):
        ptl(["-t", "A"], shard="1/1", results=earlier)

    with pytest.raises(UsageError, match="did not get as far as its tests"):
        ptl(merge=[earlier], results=str(tmp_path / "whole"))
    assert results.read(Path(earlier, folder.RESULTS)).verdicts == {("A", "a"): "PASS"}

    shard(tmp_path / "1", {"A.a": "PASS"}, [], name="1/1")
    assert ptl(merge=[earlier], results=str(tmp_path / "whole")).fields["ok"]


def test_only_shards_of_one_run_merge_and_never_over_one_of_them(tmp_path):
    first, whole = shard(tmp_path / "1", {"A.a": "PASS"}, []), str(tmp_path / "whole")
    for other, place, named in (
        (shard(tmp_path / "2", {"B.a": "PASS"}, [], ["-t", "B"]), whole, "other arguments"),
        (saved(tmp_path / "3", {"A.b": "PASS"}), whole, "not from a run with --shard"),
        (shard(tmp_path / "4", {"A.a": "FAIL"}, [], name="4/4"), whole, "with 4 shards"),
        (first, first, "would replace"),
    ):
        with pytest.raises(UsageError, match=named):
            ptl(merge=[first, other], results=place)


def test_runs_with_no_test_in_common_do_not_agree(tmp_path):
    runs = [saved(tmp_path / name, {f"{name}.a": "PASS"}) for name in "AB"]
    assert not ptl(compare=runs).fields["ok"]


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"testsuites": 1}', json.dumps({"additional_data": {"pbsreset": {"format": 2}}})],
)
def test_a_file_that_is_not_results_is_named(tmp_path, content):
    (tmp_path / "odd").write_text(content)
    with pytest.raises(UsageError, match="odd"):
        ptl(compare=[str(tmp_path / "odd")] * 2)


@pytest.mark.parametrize(
    ("closed", "lasting", "is_short"),
    [(0, 0, False), (384, 0, False), (385, 0, True), (1, 384, True), (100, 385, False)],
)
def test_a_test_waits_only_for_ports_that_will_become_free(closed, lasting, is_short):
    established = 1
    states = [procfs.TCP_TIME_WAIT] * closed + [established] * lasting
    taken = [procfs.TcpSocket(512 + n, state) for n, state in enumerate(states)]
    taken += [procfs.TcpSocket(port, procfs.TCP_TIME_WAIT) for port in range(40000, 40600)]
    assert resets.are_ports_short(taken) == is_short


def test_the_account_adds_up_and_groups_hand_overs_by_reason():
    total, entry = Account(), {"task": "the reverts", "reason": "why", "seconds": 2.0}
    for test in ("A.a", "A.b"):
        part = Account(3, 0.5, [{**entry, "test": test}])
        total.add(part.take())
        assert part == Account()
    assert total.lines() == [
        "6 resets took 1.0 s; 2 hand-overs to PTL took 4.0 s",
        "  the reverts of A.a and 1 more, 4.0 s: why",
    ]
