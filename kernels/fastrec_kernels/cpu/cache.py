"""The disk cache of compiled kernels.

Numba's own cache misses a change in a helper's file, raises where nothing is writable, and can mix up the entries of
two processes that compile at once. Here each build is one file, named by everything that it depends on.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching, serialize


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def name_closure(function: Any) -> Any:
    """Add what a closure captured to its name, so that the products of one factory share no symbol or cache entry."""
    if function.__closure__:
        captured = [cell.cell_contents for cell in function.__closure__]
        function.__qualname__ += "_" + _digest([getattr(value, "__qualname__", value) for value in captured])
    return function


def _uses_numba(module: ModuleType) -> bool:
    origins = (
        each.__name__ if isinstance(each, ModuleType) else type(each).__module__ for each in vars(module).values()
    )
    return any(origin.startswith(("numba.", "llvmlite.")) for origin in origins)


@functools.cache
def _source_stamp(module_name: str) -> str:
    """A digest of a module's file and constants, and of our Numba modules that it imports from, directly or not."""
    packages = module_name.partition(".")[0], "fastrec_kernels"
    pending, parts = [module_name], {}
    while pending:
        name = pending.pop()
        module = sys.modules.get(name)
        if name in parts or module is None or not (name == module_name or _uses_numba(module)):
            continue
        parts[name] = _module_stamp(name)
        for value in vars(module).values():
            origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(origin, str) and origin.partition(".")[0] in packages:
                pending.append(origin)
    return _digest((numba.__version__, sorted(parts.items())))


def _module_stamp(name: str) -> str:
    module = sys.modules[name]
    constants = {
        key: value for key, value in vars(module).items() if key.isupper() and isinstance(value, int | float | tuple)
    }
    return _digest((Path(str(module.__file__)).read_bytes(), constants))


_announced: set[str] = set()


def _announce(function: Callable[..., Any], remark: str) -> None:
    """One line for each operation. What the operations share gets one only if it comes first."""
    operation = function.__module__.removeprefix("fastrec_kernels.").removeprefix("fastrec.").partition(".")[0]
    if operation not in _announced:
        _announced.update((operation, "cpu", "rows"))
        subject = "CPU kernels" if operation in ("cpu", "rows") else f"the CPU kernels of {operation}"
        print(f"fastrec: compiling {subject} ({remark})", file=sys.stderr, flush=True)


class _Entries:
    """One function's builds, a file for each signature and CPU. Stands in for Numba's index and data files."""

    def __init__(self, folder: str, name: str, stamp: str) -> None:
        self.folder, self.name, self.stamp = Path(folder), name, stamp

    def _path(self, key: object) -> Path:
        return self.folder / f"{self.name}.{_digest(key)}.{self.stamp}.nbc"

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # absent or damaged: compile it again
            return None

    def save(self, key: object, build: Any) -> None:
        for outdated in self.folder.glob(f"{self.name}.{_digest(key)}.*.nbc"):
            outdated.unlink(missing_ok=True)
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(serialize.dumps(build))
            partial.replace(self._path(key))
        finally:
            partial.unlink(missing_ok=True)


def _named_tuples(kinds: Any) -> list[object]:
    """Where their classes live, and their fields. A signature's text has neither, and a release may change both."""
    found: list[object] = []
    for kind in kinds:
        if isinstance(kind, numba.types.NamedTuple | numba.types.NamedUniTuple):
            found.append((kind.instance_class.__module__, kind.fields))
        if isinstance(kind, numba.types.BaseTuple):
            found += _named_tuples(kind)
    return found


class _DiskCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        version = f"py{sys.version_info.major}{sys.version_info.minor}"
        name = f"{function.__module__}.{function.__qualname__.replace('<locals>.', '')}.{version}"
        self._cache_file = _Entries(self.cache_path, name, _source_stamp(function.__module__))

    def _index_key(self, signature: Any, codegen: Any) -> object:
        return str(signature), _named_tuples(signature), codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        build = super().load_overload(signature, context)
        if build is None:
            _announce(self._py_func, "first use only")
        return build

    def save_overload(self, signature: Any, build: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not fail the call
            super().save_overload(signature, build)


class _NoCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def load_overload(self, signature: Any, context: Any) -> None:
        _announce(self.function, "set NUMBA_CACHE_DIR to a writable folder to keep them")


def disk_cache(function: Callable[..., Any]) -> Any:
    """A cache in NUMBA_CACHE_DIR, beside the source or in the user's cache folder: the first that can be written."""
    try:
        return _DiskCache(function)
    except (RuntimeError, OSError):
        return _NoCache(function)
