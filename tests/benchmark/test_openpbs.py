from types import SimpleNamespace

import pytest

from benchmark.openpbs.host import Unfit
from benchmark.openpbs.observer import complaint, parsed, settings
from benchmark.openpbs.sitting import anonymous, chosen

CLEAN = """Server lab
    server_state = Active
    scheduling = True
    total_jobs = 0

Queue workq
    queue_type = Execution
    total_jobs = 0

Node lab
    state = free
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN, None),
        ("", "the server does not answer"),
        (CLEAN.replace("total_jobs = 0", "total_jobs = 2", 1), "the server has 2 jobs"),
        (CLEAN.replace("free", "down"), "the node is not free: ['down']"),
        (CLEAN.partition("Node")[0], "the node is not free: []"),
        (CLEAN.replace("= True", "= False"), "settings differ: Server scheduling"),
        (CLEAN + "Queue b\n    queue_type = Route\n", "settings differ: Queue b queue_type"),
    ],
)
def test_the_observer_is_content_only_with_a_clean_server(text, expected):
    assert complaint(parsed(text), settings(parsed(CLEAN))) == expected


def test_cases_are_chosen_by_whole_words():
    cases = [SimpleNamespace(name=name) for name in ("baseline-1000", "baseline-10000", "idle")]
    assert chosen(cases, []) == cases
    assert chosen(cases, ["baseline-1000"]) == cases[:1]
    assert chosen(cases, ["baseline", "baseline-1000"]) == cases[:2]
    with pytest.raises(Unfit, match="there is no case base;"):
        chosen(cases, ["base"])


def test_a_recorded_failure_names_no_host_and_no_path():
    text = "job 3.lab.example.org is left in /var/spool/pbs, on lab"
    found = anonymous(text, SimpleNamespace(server="lab.example.org"))
    assert found == "job 3.HOST is left in PATH, on HOST"
