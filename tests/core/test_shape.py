"""The public names, and the rules about which module may know what."""

import ast
import configparser
import re
import sys
from functools import cache
from pathlib import Path

import pytest

import pbsreset
import pbsreset.plugin

ROOT = Path(__file__).parents[2]
PRODUCT = sorted([*ROOT.glob("pbsreset/**/*.py"), *ROOT.glob("strategies/**/*.py")])
ON_HOST = [path for path in PRODUCT if path.parent.name == "onhost"]
PUBLIC = {
    pbsreset: """HostsUninspected PbsResetError Problem Refused Report ResetFailed SchedulerError
        Status TimedOut Unhealthy UsageError Workload delete_baseline diff_baseline list_baselines
        prune_archives reset save_baseline status strategies wait""",
    pbsreset.plugin: """Canary Configuration Configure Costs EndState Force Mark Plan Problem
        Rebuild Refused Repair Restore Run Scheduler SchedulerError Session Settings Site Situation
        Step Strategy Unhealthy Workload""",
}
NEWER_THAN_3_6 = {
    *("__future__", "dataclasses", "Protocol", "Literal", "TypedDict", "Final", "nullcontext"),
    *("removeprefix", "removesuffix", "capture_output", "missing_ok", "dirs_exist_ok", "time_ns"),
    *("cached_property", "is_relative_to", "isascii", "fromisoformat"),
}


@cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def package_of(path):
    name = ".".join(path.parent.relative_to(ROOT).parts)
    return re.sub("^strategies", "pbsreset_strategies", name)


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names_stay(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module].split())
    assert all(getattr(module, name) is not None for name in module.__all__)


def test_the_core_and_the_strategies_name_no_scheduler():
    # The command's own name, the strategy qdel, and the hint at where to look are allowed.
    named = re.compile(
        r"openpbs|torque|condor|schedulers\.|qmgr|qstat|qsub|pbs_(?!conf_file)", re.I
    )
    neutral = ("pbsreset.core", "pbsreset.system", "pbsreset_strategies")
    paths = [path for path in PRODUCT if package_of(path) in neutral]
    assert len(paths) > 20
    assert {path.name: found for path in paths if (found := named.findall(path.read_text()))} == {}


def test_the_strategies_use_only_what_any_plugin_may():
    for path in ROOT.glob("strategies/*.py"):
        ours = [name for name in imports(path) if name.startswith("pbsreset")]
        assert all(name.startswith("pbsreset.plugin.") for name in ours), path


@pytest.mark.parametrize("library", ["sh", "psutil", "stevedore", "ClusterShell"])
def test_each_library_is_imported_by_one_module(library):
    users = [
        path for path in PRODUCT if any(name.partition(".")[0] == library for name in imports(path))
    ]
    assert len(users) == 1


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == set(map(package_of, PRODUCT))


def test_code_for_other_hosts_imports_only_what_is_sent_along():
    assert ON_HOST
    for path in ON_HOST:
        sent = ("pbsreset.toolkit.onhost.", package_of(path) + ".")
        for name in imports(path):
            assert name.startswith(sent) or name.partition(".")[0] in sys.stdlib_module_names, path


def test_code_for_other_hosts_suits_python_3_6():
    for path in ON_HOST:
        text = path.read_text()
        ast.parse(text, path, feature_version=(3, 6))
        assert not NEWER_THAN_3_6 & set(re.findall(r"\w+", text)), path
        assert not re.search(r"shlex\.join|\btext=True|functools\.cache\b", text), path
        # Annotations are evaluated as a module loads.
        assert not re.search(r"\b(list|dict|set|tuple|type)\[|\| None\b", text), path
