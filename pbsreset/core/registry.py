"""Finds plugins through their entry points, and checks each as it loads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stevedore import ExtensionManager

from pbsreset.core.model import EndState
from pbsreset.core.scheduler import Scheduler
from pbsreset.core.strategy import Plan, Situation, Step, Strategy
from pbsreset.errors import PbsResetError, Refused, ResetFailed, UsageError

Warn = Callable[[str], None]
_Accept = Callable[[EntryPoint, Any], Any]


# Each call reads the metadata of every installed package.
_installed = cache(entry_points)


class _Manager(ExtensionManager[Any]):
    def list_entry_points(self) -> list[EntryPoint]:
        # stevedore's own list comes from a cache on disk, which can miss a reinstall.
        return list(_installed().select(group=self.namespace))

    def _load_one_plugin(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super()._load_one_plugin(*arguments, **options)
        except (AssertionError, SystemExit) as error:
            # stevedore lets these through, and one plugin would stop all the others.
            raise ImportError(_described(error)) from error


class _Foreign:
    """Another package's strategy, whose faults become errors that name it."""

    def __init__(self, name: str, strategy: Strategy) -> None:
        self.destroys = strategy.destroys
        self.end_states = strategy.end_states
        self._name = name
        self._strategy = strategy

    def plan(self, situation: Situation) -> Plan:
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

    def reject(_manager: object, entry: EntryPoint, error: BaseException) -> None:
        broken[entry.name] = f"{entry.value}: {_described(error)}"

    manager = _Manager(group, on_load_failure_callback=reject)
    # Ours come first, so that no other package can change what a built-in name destroys.
    for extension in sorted(manager, key=lambda found: not _is_ours(found.entry_point)):
        try:
            if extension.name in usable:
                raise ValueError("another plugin has this name")
            usable[extension.name] = accept(extension.entry_point, extension.plugin)
        except Exception as error:
            reject(manager, extension.entry_point, error)
    return usable, broken


def _is_ours(entry: EntryPoint) -> bool:
    return entry.module.partition(".")[0] in ("pbsreset", "pbsreset_strategies")


def _require_methods(plugin: object, protocol: type) -> None:
    methods = [name for name in vars(protocol) if not name.startswith("_")]
    if missing := [name for name in methods if not callable(getattr(plugin, name, None))]:
        raise TypeError(f"it lacks the method {', '.join(missing)}")


def _accept_strategy(entry: EntryPoint, plugin: Any) -> Any:
    strategy = plugin()
    _require_methods(strategy, Strategy)
    if not isinstance(getattr(strategy, "destroys", None), str):
        raise TypeError("its `destroys` must be a string")
    end_states = getattr(strategy, "end_states", None)
    if not isinstance(end_states, tuple | list) or set(map(type, end_states)) != {EndState}:
        raise TypeError("its `end_states` must be a tuple of EndState values")
    return strategy if _is_ours(entry) else _Foreign(entry.name, strategy)


def _accept_scheduler(_entry: EntryPoint, plugin: Any) -> Any:
    _require_methods(plugin, Scheduler)
    return plugin


_KINDS: dict[str, tuple[str, _Accept]] = {
    "strategy": ("pbsreset.strategies", _accept_strategy),
    "scheduler": ("pbsreset.schedulers", _accept_scheduler),
}


def _plugins(kind: str, warn: Warn) -> dict[str, Any]:
    usable, broken = _load(*_KINDS[kind])
    for name, reason in broken.items():
        warn(f"ignoring the {kind} plugin {name} ({reason})")
    return usable


def _pick(kind: str, name: str, plugins: dict[str, Any]) -> Any:
    if name in plugins:
        return plugins[name]
    if reason := _load(*_KINDS[kind])[1].get(name):
        raise Refused(f"the {kind} plugin {name} is broken ({reason}); mend or reinstall it")
    raise UsageError(f"there is no {kind} {name!r}; choose from {', '.join(sorted(plugins))}")


def _detected(name: str, plugin: type[Scheduler], warn: Warn) -> bool:
    try:
        return plugin.detect()
    except Exception as error:
        warn(f"ignoring the scheduler plugin {name} ({_described(error)})")
        return False


def strategies(warn: Warn) -> dict[str, Strategy]:
    return _plugins("strategy", warn)


def strategy(name: str, warn: Warn) -> Strategy:
    chosen: Strategy = _pick("strategy", name, strategies(warn))
    return chosen


def scheduler(name: str | None, warn: Warn) -> tuple[str, type[Scheduler]]:
    plugins = _plugins("scheduler", warn)
    if name is None:
        present = [found for found in sorted(plugins) if _detected(found, plugins[found], warn)]
        if not present:
            raise Refused(
                f"found no scheduler here (looked for {', '.join(sorted(plugins))}); "
                "set PBS_CONF_FILE if pbs.conf is not in /etc, or try: pbsreset demo"
            )
        if len(present) > 1:
            raise UsageError(f"found {' and '.join(present)}; choose one with --scheduler")
        name = present[0]
    return name, _pick("scheduler", name, plugins)
