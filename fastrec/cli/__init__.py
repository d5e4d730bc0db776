"""The `fastrec` command. Command modules import torch inside their functions, so that `--help` is quick."""

import atexit
import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from fastrec import __version__

# One line a command: its name, and the function as "module:name" within this package.
COMMANDS = {
    "bench": "bench:bench",
    "check": "check:check",
    "evaluate": "evaluate:evaluate",
    "predict": "predict:predict",
    "prepare": "prepare:prepare",
    "profile": "profile:profile",
}
TRAIN_COMMANDS = {
    "naml": "train_naml:train_naml",
    "din": "train_din:din",
    "edin": "train_din:edin",
    "dinmp": "train_din:dinmp",
}

# What bad input raises. Anything else is a fault of fastrec, and keeps its traceback.
USER_ERRORS = (ValueError, OSError, ModuleNotFoundError)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fastrec {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Fused kernels for attention pooling, TextCNN and long behaviour histories, and the models built on them."""


def _group(commands: dict[str, str]) -> typer.Typer:
    group = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, home in commands.items():
        module, function = home.split(":")
        group.command(name)(getattr(import_module(f"{__name__}.{module}"), function))
    return group


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. FASTREC_TRACEBACK=1 shows where an error came from."""
    app = _group(COMMANDS)
    app.callback()(_root)
    app.add_typer(_group(TRAIN_COMMANDS), name="train", help="Train a model into a run folder.")
    try:
        app(args=_as_meant(sys.argv[1:] if arguments is None else arguments), prog_name="fastrec")
    except Exception as error:
        if os.environ.get("FASTREC_TRACEBACK") or not (isinstance(error, USER_ERRORS) or _out_of_memory(error)):
            raise
        print(f"Error: {_describe(error)}", file=sys.stderr)
        sys.exit(1)


def program() -> None:
    """`main`, in a process that is fastrec's own."""
    # Full collections walk torch's million objects, during its import and again at exit: a second of every command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if "WORLD_SIZE" not in os.environ:  # a process group's threads end only when it is collected
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A result is worth more than a character that the output's encoding lacks, and a closed pipe shows at once.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    main()


def _as_meant(arguments: Sequence[str]) -> list[str]:
    """Catch what a shell lets through: an unset variable, which as a path is the working folder, and `--out=~/run`."""
    for before, argument in zip(["fastrec", *arguments], arguments, strict=False):
        if not argument or re.fullmatch(r"--[\w-]+=", argument):
            raise ValueError(f"the value after {argument or before} is empty: is a shell variable not set?")
    return [re.sub(r"^(--[\w-]+=)?~/", lambda at: f"{at[1] or ''}{os.path.expanduser('~')}/", a) for a in arguments]


def _out_of_memory(error: Exception) -> bool:
    """PyTorch raises a RuntimeError, which on the CPU has no type of its own."""
    phrases = "out of memory", "DefaultCPUAllocator"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(p in str(error) for p in phrases))


def _describe(error: Exception) -> str:
    if _out_of_memory(error):
        return "out of memory: choose a smaller batch, a smaller model or less data"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
