"""Changes to PyTorch's modules, made when the job imports them."""

from __future__ import annotations

import functools
import importlib.util
import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every Python in the job.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_changes: dict[str, list[Callable[[ModuleType], None]]] = {}


def after(name: str, change: Callable[[ModuleType], None]) -> None:
    """Calls `change` right after the module has been executed, before any other imports names from it."""
    if name in sys.modules:
        change(sys.modules[name])
        return
    _changes.setdefault(name, []).append(change)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def before_call(owner: Any, name: str, observe: Callable[..., None]) -> None:
    """Has `observe` see the arguments of each call of a function or method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, observed)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        changes = _changes.pop(name, None)
        if changes is None:
            return None
        spec = importlib.util.find_spec(name)
        _changes[name] = changes  # The caller may only be asking whether the module exists.
        if spec is not None and spec.loader is not None:
            _change_on_load(spec.loader, name)
        return spec


def _change_on_load(loader: Any, name: str) -> None:
    execute = loader.exec_module

    def execute_and_change(module: ModuleType) -> None:
        execute(module)
        for change in _changes.pop(name, ()) if module.__name__ == name else ():
            change(module)

    loader.exec_module = execute_and_change


_finder = _Finder()
