"""`python -m fsdp_clip`: patch, and then run a script as `python` would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from .._torch.interpreter import run_as_main
from .patch import patch

_OURS = (__name__, run_as_main.__module__)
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
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            raise
        applied._has_seen_a_clip = True  # it may just not have got that far
        if isinstance(error, (SystemExit, KeyboardInterrupt)):
            raise
        traceback = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        raise SystemExit(1) from None


def _run(arguments: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        run_as_main(arguments[1])
        return
    sys.argv, path = arguments, os.path.abspath(arguments[0])
    extends_path = not getattr(sys.flags, "safe_path", False)
    if extends_path:
        del sys.path[0]  # the working directory, which our own -m has put there
    if pkgutil.get_importer(path) is not None:  # a folder or an archive with a __main__.py
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
        return
    if extends_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in _OURS:
        traceback = traceback.tb_next
    return traceback


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(2)
