"""Finds plugins through their entry points, and checks each as it loads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint
from types import ModuleType
from typing import Any

from pbsreset.errors import Message, Option, PbsResetError, Refused, ResetFailed, UsageError
from pbsreset.plugin import EndState, ObservedSituation, Plan, Scheduler, Step, Strategy
from pbsreset.plugin.scheduler import CAPABILITIES
from pbsreset.spelling import hint

SCHEDULER_VARIABLE = "PBSRESET_SCHEDULER"

Warn = Callable[[str], None]
_Accept = Callable[[EntryPoint, Any], Any]


@cache
def _manager_class() -> Any:
    """Import stevedore with its cache on disk switched off, by giving it no folder for one.

    That cache compares times to about two minutes, so it can miss a reinstall for good.
    """
    earlier = os.environ.get("XDG_CACHE_HOME")
    os.environ["XDG_CACHE_HOME"] = os.devnull
    try:
        from stevedore import NamedExtensionManager
    finally:
        del os.environ["XDG_CACHE_HOME"]
        os.environ.update({} if earlier is None else {"XDG_CACHE_HOME": earlier})
    return NamedExtensionManager


class _Foreign:
    """Another package's strategy, whose faults become errors that name it."""

    def __init__(self, name: str, strategy: Strategy) -> None:
        self.destroys = strategy.destroys
        self.end_states = strategy.end_states
        self.may_be_chosen = getattr(strategy, "may_be_chosen", False)
        self._name = name
        self._strategy = strategy

    def plan(self, situation: ObservedSituation) -> Plan:
        with self._blamed(Refused, "could not plan"):
            return self._guarded(self._strategy.plan(situation))

    def _guarded(self, plan: Plan) -> Plan:
        if not isinstance(plan, Plan) or not all(isinstance(one, Step) for one in plan.steps):
            raise TypeError("it must return a Plan whose steps are Steps")
        steps = tuple(replace(step, action=partial(self._act, step)) for step in plan.steps)
        return replace(plan, steps=steps, fallback=plan.fallback and self._guarded(plan.fallback))

    def _act(self, step: Step, run: Any) -> None:
        with self._blamed(ResetFailed, f"failed at {step.name!r}"):
            step.action(run)

    @contextmanager
    def _blamed(self, kind: type[PbsResetError], what: str) -> Iterator[None]:
        try:
            yield
        except kind:
            raise
        except (Exception, SystemExit) as error:
            raise kind(f"the strategy plugin {self._name} {what}: {_described(error)}") from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@cache
def _load(group: str, accept: _Accept) -> tuple[dict[str, Any], dict[str, str]]:
    """The usable plugins of a group, and what is wrong with each of the others."""
    usable: dict[str, Any] = {}
    broken: dict[str, str] = {}

    def note_failure(_manager: object, entry: EntryPoint, error: BaseException) -> None:
        broken[entry.name] = f"{entry.value}: {_described(error)}"

    # Without the callback, stevedore would drop a broken plugin silently.
    manager_for = partial(_manager_class(), group, on_load_failure_callback=note_failure)
    for name in dict.fromkeys(manager_for([]).entry_points_names()):
        # Load one name at a time: stevedore lets these two errors through, and loads no more.
        try:
            extensions = manager_for([name]).extensions
        except (AssertionError, SystemExit) as error:
            broken[name] = _described(error)
            continue
        # Ours come first, so that no other package can change what a built-in name destroys.
        for extension in sorted(extensions, key=lambda one: not _is_ours(one.entry_point)):
            try:
                if name in usable:
                    raise ValueError("another plugin has this name")
                usable[name] = accept(extension.entry_point, extension.plugin)
            except (Exception, SystemExit) as error:
                note_failure(None, extension.entry_point, error)
    return usable, broken


def _is_ours(entry: EntryPoint) -> bool:
    return entry.module.partition(".")[0] in ("pbsreset", "pbsreset_strategies")


def _methods(protocol: type) -> list[str]:
    return [name for name in vars(protocol) if not name.startswith("_")]


def _missing(plugin: object, protocol: type) -> list[str]:
    return [name for name in _methods(protocol) if not callable(getattr(plugin, name, None))]


def _require_methods(plugin: object, protocol: type) -> None:
    if missing := _missing(plugin, protocol):
        raise TypeError(f"it lacks the method {', '.join(missing)}")


def _accept_strategy(entry: EntryPoint, plugin: Any) -> Any:
    strategy = plugin()
    _require_methods(strategy, Strategy)
    if not isinstance(getattr(strategy, "destroys", None), str):
        raise TypeError("its `destroys` must be a string")
    end_states = getattr(strategy, "end_states", None)
    if not isinstance(end_states, (tuple, list)) or set(map(type, end_states)) != {EndState}:
        raise TypeError("its `end_states` must be a tuple of EndState values")
    return strategy if _is_ours(entry) else _Foreign(entry.name, strategy)


def _accept_scheduler(_entry: EntryPoint, plugin: Any) -> Any:
    if not callable(getattr(plugin, "detect", None)):
        raise TypeError("it lacks the method detect")
    if not _is_loader(plugin):
        _require_methods(plugin, Scheduler)
    return plugin


def _is_loader(plugin: object) -> bool:
    """Whether it is a module with `detect` and `load`, which imports its class only if chosen."""
    return isinstance(plugin, ModuleType) and hasattr(plugin, "load")


def _scheduler_class(name: str, plugin: Any, warn: Warn) -> type[Scheduler]:
    try:
        loaded: type[Scheduler] = plugin.load() if _is_loader(plugin) else plugin
        _require_methods(loaded, Scheduler)
    except Exception as error:
        raise _broken("scheduler", name, _described(error)) from error
    # Warn of capabilities that are only partly implemented. Ignore methods that belong to a
    # complete one, since two capabilities may share a method.
    whole = [capability for capability in CAPABILITIES if not _missing(loaded, capability)]
    explained = {method for capability in whole for method in _methods(capability)}
    for capability, purpose in CAPABILITIES.items():
        missing = _missing(loaded, capability)
        if missing and set(_methods(capability)) - explained - set(missing):
            warn(
                f"the scheduler plugin {name} has only a part of {capability.__name__}, so it "
                f"does not support {purpose}: it lacks the method {', '.join(missing)}"
            )
    return loaded


_KINDS: dict[str, tuple[str, _Accept]] = {
    "strategy": ("pbsreset.strategies", _accept_strategy),
    "scheduler": ("pbsreset.schedulers", _accept_scheduler),
}


def _plugins(kind: str, warn: Warn) -> dict[str, Any]:
    usable, broken = _load(*_KINDS[kind])
    for name, reason in broken.items():
        warn(f"ignoring the {kind} plugin {name} ({reason})")
    return usable


def _broken(kind: str, name: str, reason: str) -> Refused:
    return Refused(f"the {kind} plugin {name} is broken ({reason}); mend or reinstall it")


def _pick(kind: str, name: str, plugins: dict[str, Any]) -> Any:
    if name in plugins:
        return plugins[name]
    if reason := _load(*_KINDS[kind])[1].get(name):
        raise _broken(kind, name, reason)
    choices = ", ".join(sorted(plugins))
    raise UsageError(f"there is no {kind} {name!r}; choose from {choices}{hint(name, plugins)}")


def _detected(name: str, plugin: Any, warn: Warn) -> bool:
    try:
        return bool(plugin.detect())
    except Exception as error:
        warn(f"ignoring the scheduler plugin {name} ({_described(error)})")
        return False


def strategies(warn: Warn) -> dict[str, Strategy]:
    return _plugins("strategy", warn)


def strategy(name: str, warn: Warn) -> Strategy:
    chosen: Strategy = _pick("strategy", name, strategies(warn))
    return chosen


def schedulers(warn: Warn) -> dict[str, Any]:
    return _plugins("scheduler", warn)


def _naming_variables(plugin: Any) -> list[str]:
    return [name for name in getattr(plugin, "named_by", ()) if os.environ.get(name)]


def _only_scheduler_here(plugins: dict[str, Any], warn: Warn) -> str:
    """The one that the environment names, or else the only one that is set up. Never a guess."""
    variables = [name for plugin in plugins.values() for name in _naming_variables(plugin)]
    # A plugin that lists no variables is never ruled out, since it may be the one that is named.
    candidates = [
        name
        for name, plugin in sorted(plugins.items())
        if not variables or _naming_variables(plugin) or not hasattr(plugin, "named_by")
    ]
    present = [name for name in candidates if _detected(name, plugins[name], warn)]
    if len(present) > 1:
        raise Refused(
            Message(f"found {' and '.join(present)}; choose one with ", Option("scheduler"))
        )
    if present:
        return present[0]
    if variables:
        settings = ", ".join(f"{name}={os.environ[name]}" for name in variables)
        raise Refused(
            Message(
                f"found no scheduler where the environment names one ({settings}); "
                "correct or unset that, or choose one with ",
                Option("scheduler"),
            )
        )
    raise Refused(
        f"found no scheduler here (looked for {', '.join(candidates)}); "
        "set PBS_CONF_FILE if pbs.conf is not in /etc, or try: pbsreset demo"
    )


def scheduler(name: str | None, warn: Warn) -> tuple[str, type[Scheduler]]:
    plugins = schedulers(warn)
    if name is None:
        name = os.environ.get(SCHEDULER_VARIABLE) or _only_scheduler_here(plugins, warn)
    return name, _scheduler_class(name, _pick("scheduler", name, plugins), warn)
