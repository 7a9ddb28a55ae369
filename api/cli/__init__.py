"""The `eggfuse` command. It imports what a command needs only once the arguments are read."""

import contextlib
import importlib
import json
import logging
import os
import sys
from collections.abc import Sequence

from eggfuse.cli.grammar import UsageError, files_read, parse
from eggfuse.runtime import writing
from eggfuse.runtime.errors import Error

__all__ = ["main"]

_FAILED, _MISUSED, _INTERRUPTED, _UNREAD = 1, 2, 130, 141  # the last two as shells have them


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    is_verbose = False
    try:
        options = parse(given)
        is_verbose = options.verbose
        level = logging.INFO if is_verbose else logging.WARNING
        logging.basicConfig(format="eggfuse: %(message)s")
        logging.getLogger("eggfuse").setLevel(level)
        module, name = options.command
        command = getattr(importlib.import_module(f"eggfuse.cli.{module}"), name)
        # A library's chatter must not reach a script.
        with contextlib.redirect_stdout(sys.stderr), writing.Inputs(files_read(options)):
            text, data = command(options)
        encoding = sys.stdout.encoding or "utf-8"  # which may not have a file name's characters
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(json.dumps(data, indent=1, allow_nan=False) if options.json else text, flush=True)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _UNREAD
    except Exception as error:
        if is_verbose:
            logging.getLogger("eggfuse").exception("The error arose here:")
        message = " ".join(_explained(error).split())
        print(f"eggfuse: error: {message}", file=sys.stderr)
        if "--json" in given:
            print(json.dumps({"error": message, "type": type(error).__name__}))
        return _MISUSED if isinstance(error, UsageError) else _FAILED
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError):
        return f"This needs the package {error.name}, which is not installed"
    return f"{type(error).__name__}: {error} (--verbose shows where)"
