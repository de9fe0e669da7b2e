"""Python itself."""

import runpy


def run_as_main(module: str, alter_argv: bool = True) -> None:
    """What `python -m` calls.

    runpy's public functions take __main__ away before its threads and exit handlers are done.
    """
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]
