import pytest

from benchmark import results, table
from benchmark.results import Record, Run, Summary


def record(title="T", size=None, **times):
    taken = [
        Run(name.replace("_", "-"), "command", time, None if time else "a job | is left")
        for name, several in times.items()
        for time in several
    ]
    return Record(title, size or {}, {"cores": "2"}, taken)


def row(records, text):
    (line,) = [line for line in table.markdown(records).splitlines() if text in line]
    return [cell.strip() for cell in line.strip("|").split(" | ")]


def test_failed_runs_stay_out_of_the_statistics():
    assert record(qdel=[9, None, 1, 2]).seconds("qdel") == Summary(2, 1, 9, 3)
    assert record(qdel=[None]).seconds("qdel") is None


def test_saving_a_case_replaces_it_and_keeps_the_others(tmp_path):
    file = tmp_path / "results.json"
    for name, time in [("a", 1), ("b", 2), ("a", 3)]:
        results.save(file, name, record(qdel=[time]))
    assert results.read(file) == {"a": record(qdel=[3]), "b": record(qdel=[2])}


@pytest.mark.parametrize("text", ["", "notes", "[]", '{"format": 2, "cases": {}}'])
def test_another_file_is_not_overwritten(tmp_path, text):
    file = tmp_path / "other"
    file.write_text(text)
    with pytest.raises(ValueError, match="holds no benchmark results"):
        results.save(file, "a", record())
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1, 2, 30], [16], ["8", "at least 8", "yes"]),
        ([2], [15], ["7.5", "at least 8", "**no**"]),
        ([1, None], [100], ["100", "at least 8", "**no**"]),
        ([1], [], ["", "at least 8", "not measured"]),
        ([1], [None], ["", "at least 8", "not measured"]),
    ],
)
def test_a_target_is_judged_by_medians(ours, theirs, expected):
    records = {"queued-10000": record(pbsreset=ours, qdel=theirs)}
    assert row(records, "as fast as qdel")[3:] == expected


def test_a_ratio_of_runs_that_were_not_interleaved_says_so():
    records = {"queued-10000": record(pbsreset=[1])}
    records["queued-10000"].runs.append(Run("qdel", "command", 9, sitting="earlier"))
    assert row(records, "as fast as qdel")[5] == "yes (from separate runs)"


def test_the_idle_command_is_allowed_the_start_of_python():
    records = {"idle": record(pbsreset=[0.7], three_queries=[0.2], python_start=[0.5])}
    assert row(records, "+ python-start")[3:] == ["0.875", "at most 1", "yes"]


def test_auto_is_held_against_the_best_route():
    rung = record(size={"queued": 5}, pbsreset=[2], pbsreset_qdel=[3], pbsreset_restore=[1])
    found = row({"crossover-queued-5": rung}, "best route")
    assert found[2:] == ["time / best route (restore)", "2", "at most 1.5", "**no**"]


def test_a_contender_that_never_finished_is_shown():
    found = row({"other": record(pbsreset=[1], qdel=[None])}, "never clean")
    assert found[-1] == r"1 of 1 failed: a job \| is left"
