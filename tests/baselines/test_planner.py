"""The planner against a model of what the server refuses."""

import copy
from random import Random

import pytest

from pbsreset.schedulers.openpbs.configuration import planner
from pbsreset.schedulers.openpbs.configuration.planner import Operation
from pbsreset.toolkit.configuration import of_kind

RESOURCES, QUEUES, NODES = ["ra", "rb"], ["qa", "qb"], ["host", "va", "vb"]
LIMITS = {"max_run": ["[u:a=1]", "[u:b=2]"], "max_user_run": ["1"]}
ATTRIBUTES = {
    "server": {
        "default_queue": QUEUES,
        "restrict_res_to_release_on_suspend": ["ra", "ra,rb"],
        "job_sort_formula": ["a", "b"],
        "resources_max.ra": ["1", "2"],
        **LIMITS,
    },
    "sched": {"partition": ["p", "q"], "job_sort_formula": ["a", "b"], "scheduling": ["True"]},
    "queue": {
        "partition": ["p", "q"],
        "enabled": ["True"],
        "route_destinations": QUEUES,
        "resources_max.rb": ["1", "2"],
        **LIMITS,
    },
    "node": {
        "queue": QUEUES,
        "partition": ["p", "q"],
        "state": ["offline"],
        "resources_available.ra": ["1", "2", *(f"@{name}" for name in NODES)],
    },
    "hook": {"script": ["a", "b"], "configuration": ["c"], "enabled": ["true", "false"]},
}
NEW = {
    **{f"resource {name}": [{"type": "long"}, {"type": "size", "flag": "h"}] for name in RESOURCES},
    **{f"queue {name}": [{"queue_type": "Execution"}, {"queue_type": "Route"}] for name in QUEUES},
    **{f"node {name}": [{"Mom": "host"}] for name in NODES},
    **{f"sched {name}": [{}] for name in ("sa", "sb")},
    "hook h": [{}],
}
ORDERED = ("queue", "node")
FILLED_IN = {"sched": {"scheduling": "False"}, "hook": {"enabled": "true"}}


class Refusal(Exception):
    pass


def need(condition):
    if not condition:
        raise Refusal


def check_references(state):
    for section, values in state.items():
        for key, value in values.items():
            need("." not in key or f"resource {key.partition('.')[2]}" in state)
            if value.startswith("@"):
                need(state.get(f"node {value[1:]}", {}).get(key, "@")[0] != "@")
        if "queue" in values:
            queue = state.get(f"queue {values['queue']}", {})
            need(queue.get("queue_type") == "Execution")
            need(len({queue.get("partition"), values.get("partition")} - {None}) < 2)
        if section == "server":
            need("default_queue" not in values or f"queue {values['default_queue']}" in state)
            names = values.get("restrict_res_to_release_on_suspend", "").split(",")
            need(all(f"resource {name}" in state for name in names if name))


def check_agreement(state):
    need(not all(any(limit in values for values in state.values()) for limit in LIMITS))
    schedulers = [values for section, values in state.items() if section.startswith("sched ")]
    partitions = [values["partition"] for values in schedulers if "partition" in values]
    need(len(partitions) == len(set(partitions)))
    if formula := state["server"].get("job_sort_formula"):
        need(all(values.get("job_sort_formula", formula) == formula for values in schedulers))
    need([section for section in state if section.startswith("node ")][:1] in ([], ["node host"]))


def applied(state, operation):
    command, section, changes = operation
    state, kind = copy.deepcopy(state), section.partition(" ")[0]
    need((section in state) != (command == "create"))
    values = state.setdefault(section, dict(FILLED_IN.get(kind, {})))
    for key, operator, value in changes:
        need(command == "create" or key not in ("type", "flag", "queue_type", "Mom"))
        if command == "unset" or operator == "-=":
            need(kind != "hook" and key != "scheduling" and (command, key) != ("unset", "state"))
            values.pop(key, None)
            continue
        if key == "enabled" and values.get("queue_type") == "Route":
            need("route_destinations" in values)
        values[key] = value
    if command == "delete":
        del state[section]
    check_references(state)
    check_agreement(state)
    return state


def wandered(state, random, steps):
    for _ in range(steps):
        section = random.choice(["server", "server", *NEW])
        choices = ATTRIBUTES.get(section.partition(" ")[0])
        if section not in state:
            changes = [(key, "=", value) for key, value in random.choice(NEW[section]).items()]
            operation = Operation("create", section, tuple(changes))
        elif section != "server" and (not choices or random.random() < 0.1):
            operation = Operation("delete", section)
        else:
            key = random.choice(sorted(choices))
            unset = random.random() < 0.3 and key != "route_destinations"
            change = (key, "=", random.choice(choices[key]))
            operation = Operation("unset" if unset else "set", section, (change,))
        try:
            state = applied(state, operation)
        except Refusal:
            continue
    return state


def converged(wanted, state):
    done = []
    for stage, *kinds in [
        (planner.clearing, ORDERED),
        (planner.creating, "resource", "hook", "node", "queue", "sched"),
        (planner.setting_hooks,),
        (planner.setting,),
        (planner.switching, "hook", "sched"),
    ]:
        for operation in stage(wanted, state, *kinds):
            state = applied(state, operation)
            done.append(operation)
    return state, done


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_the_server_accepts_every_step_and_ends_as_wanted(first_seed):
    for seed in range(first_seed, first_seed + 120):
        random = Random(seed)
        wanted = wandered({"server": {}}, random, 120)
        present = wandered(wanted, random, random.choice([3, 30, 120]))
        reached = converged(wanted, present)[0]
        assert reached == wanted, seed
        assert of_kind(reached, *ORDERED) == of_kind(wanted, *ORDERED), seed
        assert converged(wanted, wanted)[1] == [], seed


def test_only_what_differs_is_touched():
    wanted = {"server": {"comment": "a", "log_events": "511"}, "queue q": {"Priority": "1"}}
    present = {**wanted, "server": {"comment": "b", "log_events": "511"}}
    assert converged(wanted, present)[1] == [Operation("set", "server", (("comment", "=", "a"),))]


@pytest.mark.parametrize(
    ("listed", "created"), [("abc", ""), ("ab", "c"), ("ac", "bc"), ("bca", "bc")]
)
def test_only_what_follows_a_gap_is_created_again(listed, created):
    wanted, present = (
        {"server": {}} | {f"queue {name}": {} for name in names} for names in ("abc", listed)
    )
    done = converged(wanted, present)[1]
    assert "".join(one.section[-1] for one in done if one.command == "create") == created


def test_the_port_that_an_old_default_scheduler_reports_is_left_alone():
    plain, reported = {"sched default": {}}, {"sched default": {"sched_port": "20004"}}
    assert converged(plain, reported)[1] == converged(reported, plain)[1] == []


def test_an_unset_attribute_is_the_same_as_one_at_its_default():
    wanted, present = {"server": {"resend_term_delay": "5"}}, {"server": {"flatuid": "False"}}
    assert converged(wanted, present)[1] == converged(present, wanted)[1] == []
