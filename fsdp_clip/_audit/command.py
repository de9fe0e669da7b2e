"""`python -m fsdp_clip`: patch, and then run a script as `python` would."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import shutil
import sys
import tempfile
import threading
from datetime import timedelta
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

import torch.distributed as dist

from . import via_store
from .events import (
    Event,
    EventLog,
    as_text,
    from_text,
    launchers_rank,
    say,
    summary_line,
    verdicts_in,
)
from .patch import Patch, patch_children

_OURS = (__name__,)
USAGE = """\
usage: python -m fsdp_clip [--audit [--strict]] (SCRIPT | -m MODULE) [ARGUMENTS ...]
       python -m fsdp_clip --report LOG [LOG ...] [--plot FILE.png]"""
HELP = f"""{USAGE}

Run a training script with fsdp_clip in the place of torch.nn.utils.clip_grad_norm_, and of the
clip_grad_norm_ methods of FSDP1 and Accelerate. The script needs no change, and the Python
processes that it starts are reached too. Under torchrun:

    torchrun --nproc-per-node 8 -m fsdp_clip [--audit] train.py ARGUMENTS

options:
  --audit     change nothing, and print whether the script's own clip gets the true norm
  --strict    with --audit, exit with 3 unless there was a verdict and all were ok
  -m MODULE   run a module, as python -m does
  --report    run nothing, and sum up the incident logs of a run
  --plot      with --report, draw them too
  -h, --help  show this and exit

Everything after the script or the module is passed on to it."""


def main(arguments: list[str]) -> None:
    options = set()
    while arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        option, *arguments = arguments
        if option in ("-h", "--help"):
            print(HELP)
            return
        if option == "--":
            break
        if option not in ("--audit", "--strict"):
            _fail(
                f"{USAGE}\nfsdp_clip: {option} is no option of ours. A script's go after its name."
            )
        options.add(option)
    if options == {"--strict"}:
        _fail(f"{USAGE}\nfsdp_clip: --strict needs --audit. To patch the script, pass neither.")
    if arguments in ([], ["-m"]):
        _fail(f"{USAGE}\nfsdp_clip: name the script or the module to run.")
    if arguments[0] != "-m" and not os.path.exists(arguments[0]):
        _fail(
            f"fsdp_clip: can't open file {os.path.abspath(arguments[0])!r}: there is no such file."
        )

    job = _Job(audit="--audit" in options, strict="--strict" in options)
    try:
        _run(arguments)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        traceback = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        raise SystemExit(1) from None
    job.has_succeeded = True
    _wind_down()
    if job.finish():
        raise SystemExit(3)


class _Job:
    """Patches this process and its children, and sums up what they have seen."""

    def __init__(self, audit: bool, strict: bool) -> None:
        self.has_succeeded = False
        self._strict, self._ranks, self._process = strict, _TorchrunRanks(), os.getpid()
        self._folder = tempfile.mkdtemp(prefix="fsdp_clip-")
        path = os.path.join(self._folder, "tally")
        self._log = EventLog(path)
        self._patch = Patch(audit, self._log)
        patch_children(audit, path)
        atexit.register(self._finish_a_failure)

    def finish(self) -> bool:
        """Print the summary, and return whether `--strict` fails this process."""
        if os.getpid() != self._process:  # the script has forked
            return False
        ranks, own = self._ranks, self._end()
        ranks.hand_in(own)
        verdicts = set(verdicts_in(own))
        fails = bool(verdicts - {"ok"})
        if ranks.rank == 0:
            events = own | ranks.all_events(is_patient=self._strict and not verdicts)
            say(summary_line(events))
            fails = fails or not verdicts_in(events)
        ranks.leave(with_error=self._strict and fails)
        return self._strict and fails

    def _finish_a_failure(self) -> None:
        if self.has_succeeded or os.getpid() != self._process:
            return
        events = self._end()
        if events and self._ranks.rank == 0:  # with none, it may just not have got that far
            say(summary_line(events))

    def _end(self) -> set[Event]:
        self._patch.undo()
        events = self._log.events()
        shutil.rmtree(self._folder, ignore_errors=True)
        return events


def _run(arguments: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        _run_as_main(arguments[1])
        return
    sys.argv, path = arguments, os.path.abspath(arguments[0])
    extends_path = not getattr(sys.flags, "safe_path", False)
    if extends_path:
        del sys.path[0]  # the working directory, which our own -m has put there
    if pkgutil.get_importer(path) is not None:  # a folder or an archive with a __main__.py
        sys.path.insert(0, path)
        _run_as_main("__main__", alter_argv=False)
        return
    if extends_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _from_the_script(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without our own frames on top."""
    while traceback and traceback.tb_frame.f_globals.get("__name__") in _OURS:
        traceback = traceback.tb_next
    return traceback


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(2)


_LONG_WAIT = 30 * 60.0  # seconds, as long as a process group waits by default


class _TorchrunRanks:
    """Lets the ranks under torchrun finish together, through torchrun's own store.

    Rank 0 has to hear from the others, as it may be a stage that never clips. And torchrun kills
    all ranks when one exits with an error, so none may do that while another still saves a
    checkpoint. Make this before the script runs, which may change the environment.
    """

    def __init__(self) -> None:
        self.rank, self._size = launchers_rank(), 1
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self._size = int(os.environ["WORLD_SIZE"])
            self._address = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        self._store: Any = None

    def hand_in(self, events: set[Event]) -> None:
        if self._size == 1:
            return
        with contextlib.suppress(dist.DistError):  # a job that succeeded must not fail here
            host, port = self._address
            timeout = timedelta(seconds=via_store.PATIENCE)
            store = dist.TCPStore(host, int(port), timeout=timeout)
            turn = via_store.own_part_of(store, "commands").add(str(self.rank), 1)
            self._store = via_store.own_part_of(store, f"command/{turn}")
            self._store.append("facts", as_text(events))
            self._store.add("finished", 1)

    def all_events(self, is_patient: bool) -> set[Event]:
        """The events of the ranks that have finished in time."""
        if self._wait_for("finished", self._size, _LONG_WAIT if is_patient else via_store.PATIENCE):
            return from_text(self._store.get("facts").decode())
        return set()

    def leave(self, with_error: bool) -> None:
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._store.add("left", 1)
        if with_error:
            self._wait_for("left", self._size, _LONG_WAIT)

    def _wait_for(self, key: str, count: int, seconds: float) -> bool:
        """Wait until `key` has reached `count`. Returns False if there is no store to ask."""
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                via_store.wait_until(lambda: self._store.add(key, 0) >= count, seconds)
                return True
        return False


def _run_as_main(module: str, alter_argv: bool = True) -> None:
    """What `python -m` calls.

    runpy's public functions take __main__ away before its threads and exit handlers are done.
    """
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]


def _wind_down() -> None:
    """What Python does after the script's last line: wait for threads, and run the exit handlers.

    An exit handler of our own could not set the exit code, and would not be the last to run.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
