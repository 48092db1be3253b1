"""The far end of a remote call: imports the modules it was sent, and writes no file."""

import importlib
import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Dict, List, Optional


class _SentModules:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> Optional[ModuleSpec]:
        is_package = any(module.startswith(name + ".") for module in self._sources)
        if not is_package and name not in self._sources:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        exec(compile(self._sources.get(name, ""), name, "exec"), vars(module))


def serve(order: str, tag: str) -> None:
    sources, calls = json.loads(order)
    finder: Any = _SentModules(sources)
    sys.meta_path.insert(0, finder)
    carried: List[Any] = []
    try:
        for module, function, arguments in calls:
            carried = [getattr(importlib.import_module(module), function)(*carried, *arguments)]
        answer = {"result": carried[0]}
    except OSError as error:
        answer = {"error": str(error)}
    print("\n" + tag + json.dumps(answer))
