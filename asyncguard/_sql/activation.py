"""Hooks into SQLAlchemy or Django as soon as the application has imported it, and never imports it first.

On the first cached call would be too late: the write that must be noticed comes before that.
"""

import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from asyncguard._sql.transactions.hooks import note_missing

_HOOKS = {
    "alembic.autogenerate": "asyncguard._sql.watch.postgres.autogenerate",
    "django.db.backends.base.base": "asyncguard._sql.transactions.django",
    "sqlalchemy": "asyncguard._sql.transactions.connections",
    "sqlalchemy.orm": "asyncguard._sql.transactions.sessions",
}


class _AfterImport:
    """A finder that finds nothing itself. It asks the others, and adds a step to what they load."""

    def __init__(self) -> None:
        self._asking = threading.local()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _HOOKS or getattr(self._asking, "name", None) == name:
            return None
        self._asking.name = name
        try:
            spec = find_spec(name)
        finally:
            self._asking.name = None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # some loaders serve many modules
                    _hook(name)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


_FINDER = _AfterImport()


def activate() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for name in _HOOKS:
            if name in sys.modules:
                _hook(name)


def _hook(name: str) -> None:
    if name.startswith("django."):
        import_module(_HOOKS[name])
    elif sys.modules["sqlalchemy"].__version__.startswith(("0.", "1.")):
        note_missing("the events of release 2")
    else:
        try:
            import_module(_HOOKS[name])
        except (AttributeError, ImportError, TypeError) as error:  # This is the application's own import.
            note_missing(f"what its earlier releases had ({error})")
