"""Python itself."""

import atexit
import runpy
import threading


def run_as_main(module: str, alter_argv: bool = True) -> None:
    """What `python -m` calls.

    runpy's public functions take __main__ away before its threads and exit handlers are done.
    """
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]


def wind_down() -> None:
    """What Python does after the script's last line: wait for threads, and run the exit handlers.

    An exit handler of our own could not set the exit code, and would not be the last to run.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
