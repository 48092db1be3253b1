"""Finds plugins through their entry points, and checks each as it loads."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stevedore import ExtensionManager

from pbsreset.core.model import EndState
from pbsreset.core.scheduler import Scheduler
from pbsreset.core.strategy import Strategy
from pbsreset.errors import Refused, UsageError

Warn = Callable[[str], None]


class _Manager(ExtensionManager[Any]):
    def list_entry_points(self) -> list[EntryPoint]:
        # stevedore's own list comes from a cache on disk, which can miss a reinstall.
        return list(entry_points(group=self.namespace))


@cache
def _load(group: str, accept: Callable[[Any], Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The usable plugins of a group, and what is wrong with each of the others."""
    usable: dict[str, Any] = {}
    broken: dict[str, str] = {}

    def reject(_manager: object, entry: EntryPoint, error: BaseException) -> None:
        broken[entry.name] = f"{entry.value}: {type(error).__name__}: {error}"

    manager = _Manager(group, on_load_failure_callback=reject)
    # Ours come first, so that no other package can change what a built-in name destroys.
    for extension in sorted(manager, key=lambda found: not _is_ours(found.entry_point)):
        try:
            if extension.name in usable:
                raise ValueError("another plugin has this name")
            usable[extension.name] = accept(extension.plugin)
        except Exception as error:
            reject(manager, extension.entry_point, error)
    return usable, broken


def _is_ours(entry: EntryPoint) -> bool:
    return entry.module.partition(".")[0] in ("pbsreset", "pbsreset_strategies")


def _require_methods(plugin: object, protocol: type) -> None:
    methods = [name for name in vars(protocol) if not name.startswith("_")]
    if missing := [name for name in methods if not callable(getattr(plugin, name, None))]:
        raise TypeError(f"it lacks the method {', '.join(missing)}")


def _accept_strategy(plugin: Any) -> Any:
    strategy = plugin()
    _require_methods(strategy, Strategy)
    if not isinstance(getattr(strategy, "destroys", None), str):
        raise TypeError("its `destroys` must be a string")
    end_states = getattr(strategy, "end_states", None)
    if not end_states or not set(end_states) <= set(EndState):
        raise TypeError("its `end_states` must be a tuple of EndState values")
    return strategy


def _accept_scheduler(plugin: Any) -> Any:
    _require_methods(plugin, Scheduler)
    return plugin


def _plugins(kind: str, group: str, accept: Callable[[Any], Any], warn: Warn) -> dict[str, Any]:
    usable, broken = _load(group, accept)
    for name, reason in broken.items():
        warn(f"ignoring the {kind} plugin {name} ({reason})")
    return usable


def _pick(kind: str, name: str, plugins: dict[str, Any]) -> Any:
    if name not in plugins:
        raise UsageError(f"there is no {kind} {name!r}; choose from {', '.join(sorted(plugins))}")
    return plugins[name]


def strategies(warn: Warn) -> dict[str, Strategy]:
    return _plugins("strategy", "pbsreset.strategies", _accept_strategy, warn)


def strategy(name: str, warn: Warn) -> Strategy:
    chosen: Strategy = _pick("strategy", name, strategies(warn))
    return chosen


def scheduler(name: str | None, warn: Warn) -> tuple[str, type[Scheduler]]:
    plugins = _plugins("scheduler", "pbsreset.schedulers", _accept_scheduler, warn)
    if name is None:
        present = [found for found, plugin in sorted(plugins.items()) if plugin.detect()]
        if not present:
            raise Refused(
                f"found no scheduler here (looked for {', '.join(sorted(plugins))}); "
                "set PBS_CONF_FILE if pbs.conf is not in /etc, or try: pbsreset demo"
            )
        if len(present) > 1:
            raise UsageError(f"found {' and '.join(present)}; choose one with --scheduler")
        name = present[0]
    return name, _pick("scheduler", name, plugins)
