"""An adapter rests on its framework's internals, so an unknown release must not pass."""

from __future__ import annotations

import pkgutil
import re


def require(
    package: str, oldest: tuple[int, int], too_new: tuple[int, int], version_at: str | None = None
) -> None:
    """`version_at` is "module:name", for a package that does not have a `__version__`."""
    wanted = "{}>={}.{},<{}.{}".format(package, *oldest, *too_new)
    version_at = version_at or f"{package}:__version__"
    try:
        version = pkgutil.resolve_name(version_at)
    except ModuleNotFoundError as error:
        if not version_at.startswith((f"{error.name}:", f"{error.name}.")):
            raise
        raise ModuleNotFoundError(
            f'This adapter needs {package}: pip install "{wanted}"', name=error.name
        ) from error
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < too_new:
        raise ImportError(
            f"This adapter supports {wanted}, but {version} is installed. Install one of those, "
            "or upgrade fsdp_clip."
        )
