"""The public names, and the rules about which module may know what."""

import ast
import graphlib
import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import pbsreset
import pbsreset.plugin

ROOT = Path(__file__).parents[1]
PRODUCT = sorted([*ROOT.glob("pbsreset/**/*.py"), *ROOT.glob("strategies/**/*.py")])
ON_HOST = [path for path in PRODUCT if path.parent.name == "onhost"]
RELEASED = {
    pbsreset: """HostsUninspected PbsResetError Problem Refused Report ResetFailed SchedulerError
        Status TimedOut Unhealthy UsageError Workload delete_baseline diff_baseline list_baselines
        prune_archives reset save_baseline status strategies wait""",
    pbsreset.plugin: """Canary Configuration Configure Costs EndState Force Mark Plan Problem
        Rebuild Refused Repair Restore Scheduler SchedulerError Settings
        Step Strategy Unhealthy Workload""",
}
# A module imports only from its own layer and those before it.
LAYERS = [
    "spelling",
    "results",
    "errors",
    "toolkit.onhost",
    "storage",
    "transport",
    "plugin",
    "toolkit.configuration",
    "baselines",
    "toolkit",
    "core",
]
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


@pytest.mark.parametrize("module", RELEASED, ids=lambda module: module.__name__)
def test_the_released_names_stay(module):
    assert set(RELEASED[module].split()) <= set(module.__all__)
    assert all(getattr(module, name) is not None for name in module.__all__)


@pytest.mark.parametrize("module", RELEASED, ids=lambda module: module.__name__)
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def layer_of(name):
    """Its place in LAYERS. All that is not listed lies above them."""
    found = [
        (len(part), place)
        for place, part in enumerate(LAYERS)
        if f"{name}.".startswith(f"pbsreset.{part}.")
    ]
    return max(found)[1] if found else len(LAYERS)


def test_imports_run_one_way():
    upwards = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in PRODUCT
        for name in imports(path)
        if name.startswith("pbsreset")
        and layer_of(name) > layer_of(f"{package_of(path)}.{path.stem}")
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = {
        f"{package_of(path)}.{path.stem}".removesuffix(".__init__"): path for path in PRODUCT
    }
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    graphlib.TopologicalSorter({module: needs[module] - {module} for module in needs}).prepare()


def test_the_toolkits_manual_names_only_what_exists():
    page = (ROOT / "docs/toolkit.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \|([^|]*)", page, re.MULTILINE)
    assert rows
    for name, listed in rows:
        module = import_module(f"pbsreset.toolkit.{name}")
        assert [one for one in re.findall(r"`(\w+)", listed) if not hasattr(module, one)] == []


def test_the_scheduler_plugins_import_only_the_plugin_interface_and_the_toolkit():
    for path in ROOT.glob("pbsreset/schedulers/*/**/*.py"):
        own = path.relative_to(ROOT).parts[2]
        allowed = ("plugin.", "toolkit.", "schedulers.pbs_family.", f"schedulers.{own}.")
        ours = [name.partition(".")[2] for name in imports(path) if name.startswith("pbsreset.")]
        assert [name for name in ours if not name.startswith(allowed)] == [], path


def test_nothing_but_the_demo_knows_the_stand_in():
    knowing = [
        path.relative_to(ROOT).parts[1]
        for path in PRODUCT
        if any(name.startswith("pbsreset.standin") for name in imports(path))
    ]
    assert set(knowing) <= {"standin", "cli", "private"}


def test_the_core_and_the_strategies_name_no_scheduler():
    # The command's own name, the strategy qdel, and the hint at where to look are allowed.
    named = re.compile(
        r"openpbs|torque|condor|schedulers\.|qmgr|qstat|qsub|pbs_(?!conf_file)", re.I
    )
    neutral = ("pbsreset.core", "pbsreset.transport", "pbsreset_strategies")
    paths = [path for path in PRODUCT if package_of(path) in neutral]
    assert len(paths) > 20
    assert {path.name: found for path in paths if (found := named.findall(path.read_text()))} == {}


def test_the_strategies_use_only_what_any_plugin_may():
    for path in ROOT.glob("strategies/*.py"):
        ours = [name for name in imports(path) if name.startswith("pbsreset")]
        assert all(name.startswith("pbsreset.plugin.") for name in ours), path


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_code_for_other_hosts_imports_only_what_is_sent_along():
    assert ON_HOST
    for path in ON_HOST:
        sent = (
            "pbsreset.toolkit.onhost.",
            "pbsreset.schedulers.pbs_family.onhost.",
            package_of(path) + ".",
        )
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
