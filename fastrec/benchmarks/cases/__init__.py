"""Every benchmark case, and the user's choice among them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from fastrec.benchmarks.case import Case

# Each of these modules has `cases(gpu: bool) -> list[Case]`.
MODULES = ("text", "target", "naml", "dinmp", "aggregate", "peers")


def all_cases(gpu: bool) -> list[Case]:
    """A GPU gets larger shapes and targets of its own."""
    return [case for module in MODULES for case in import_module(f"{__name__}.{module}").cases(gpu)]


def select(patterns: Sequence[str], gpu: bool) -> list[Case]:
    """A pattern is a name, its first words, a glob, "all" or "targets". With none, the default cases."""
    cases = all_cases(gpu)
    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise ValueError(f"no case matches {pattern!r}: choose among {', '.join(case.name for case in cases)}")
    if not patterns:
        return [case for case in cases if case.default]
    return [case for case in cases if any(matches(case, pattern) for pattern in patterns)]


def matches(case: Case, pattern: str) -> bool:
    pattern = pattern.lower()
    if pattern == "targets":
        return bool(case.targets)
    return pattern == "all" or fnmatchcase(case.name, pattern) or fnmatchcase(case.name, f"{pattern}-*")
