"""The options that say how to read an event log, shared by every command that takes one."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

from typer import Option

from fastrec.data.columns import Columns

__all__ = ["Columns", "if_given", "with_columns"]


def _text(flag: str, metavar: str, help: str) -> Any:
    return Annotated[str | None, Option(flag, metavar=metavar, help=help)]


# By field of `Columns`.
_OPTIONS = {
    "user": _text("--user", "C", "The column of user ids (default: user)."),
    "item": _text("--item", "C", "The column of item ids (default: item)."),
    "time": _text("--time", "C", "The column of times (default: time)."),
    "category": _text("--category", "C", "The column of categories: in --items if that is given, else in the log."),
    "label": _text("--label", "C", "A column of 1 and 0. Rows are then samples, and histories hold the positive ones."),
    "features": Annotated[
        list[str] | None, Option("--feature", metavar="C", help="A further categorical column. May be repeated.")
    ],
    "items": _text("--items", "FILE", "A file with each item's category."),
    "columns": _text("--columns", "A,B,...", "The names of all columns, for a file with no header."),
    "sep": _text("--sep", "S", "The separator, if it is none of , ; | :: and tab."),
    "time_format": _text(
        "--time-format",
        "F",
        "day-first or month-first; a unit of numbers (s, ms, us, ns, days, excel); or a pattern such as %y%m%d%H.",
    ),
    "encoding": _text("--encoding", "E", "The encoding of text files, such as cp1252 or utf-16 (default: utf-8)."),
    "skip_malformed": Annotated[bool | None, Option("--skip-malformed", help="Skip and count malformed rows.")],
    "literal_ids": Annotated[bool | None, Option("--literal-ids", help="Users named NA, null or the like are real.")],
}


def with_columns(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `columns: Columns` with one option for each of its fields."""

    @wraps(command)
    def parse_columns(**options: Any) -> None:
        given = {name: value for name in _OPTIONS if (value := options.pop(name))}
        if "items" in given:  # a run remembers this path, and may be used from another folder
            given["items"] = os.path.abspath(given["items"])
        command(**options, columns=Columns(**given))

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if parameter.name == "columns":
            parameters += [inspect.Parameter(name, keyword, default=None, annotation=a) for name, a in _OPTIONS.items()]
        else:
            parameters.append(parameter.replace(kind=keyword))
    parse_columns.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parse_columns.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return parse_columns


def if_given(columns: Columns) -> Columns | None:
    """None unless the command line had an option for the log's columns."""
    return columns if any(getattr(columns, field.name) is not field.default for field in fields(columns)) else None
