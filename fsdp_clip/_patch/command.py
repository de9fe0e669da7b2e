"""`python -m fsdp_clip`: patch, and then run a script as `python` would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from .patch import patch

USAGE = "usage: python -m fsdp_clip [--audit] (SCRIPT | -m MODULE) [ARGUMENTS ...]"
HELP = f"""{USAGE}

Run a training script with fsdp_clip in the place of torch.nn.utils.clip_grad_norm_, and of the
clip_grad_norm_ methods of FSDP1 and Accelerate. The script needs no change. Under torchrun:

    torchrun --nproc-per-node 8 -m fsdp_clip [--audit] train.py ARGUMENTS

options:
  --audit     change nothing, and print whether the script's own clip gets the true norm
  -m MODULE   run a module, as python -m does
  -h, --help  show this and exit

Everything after the script or the module is passed on to it."""


def main(arguments: list[str]) -> None:
    audit = False
    while arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        option, *arguments = arguments
        if option in ("-h", "--help"):
            print(HELP)
            return
        if option == "--":
            break
        if option != "--audit":
            _fail(
                f"{USAGE}\nfsdp_clip: {option} is no option of ours. A script's go after its name."
            )
        audit = True
    if arguments in ([], ["-m"]):
        _fail(f"{USAGE}\nfsdp_clip: name the script or the module to run.")
    if arguments[0] != "-m" and not os.path.exists(arguments[0]):
        _fail(
            f"fsdp_clip: can't open file {os.path.abspath(arguments[0])!r}: there is no such file."
        )

    applied = patch(audit=audit)
    try:
        _run(arguments)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        applied._has_seen_a_clip = True  # it may just not have got that far
        traceback = _from_the_script(error.__traceback__)
        if traceback is None and isinstance(error, ImportError):
            raise SystemExit(f"{sys.executable}: {error}") from None
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        raise SystemExit(1) from None


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    sys.argv, path = arguments, os.path.abspath(arguments[0])
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the working directory, which our own -m has put there
    if pkgutil.get_importer(path) is not None:  # a folder or an archive with a __main__.py
        runpy.run_path(arguments[0], run_name="__main__")
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # Unlike runpy, this leaves the script as __main__ for its threads and exit handlers too.
    module = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(2)
