"""An adapter rests on its framework's internals, so an unknown release must not pass."""

from __future__ import annotations

import importlib
import re


def require(framework: str, oldest: tuple[int, int], too_new: tuple[int, int]) -> None:
    wanted = "{}>={}.{},<{}.{}".format(framework, *oldest, *too_new)
    try:
        version = importlib.import_module(framework).__version__
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise ModuleNotFoundError(
            f'This adapter needs {framework}: pip install "{wanted}"', name=framework
        ) from error
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < too_new:
        raise ImportError(
            f"This adapter supports {wanted}, but {version} is installed. Install one of those, "
            "or upgrade fsdp_clip."
        )
