"""Runs as each child of `python -m fsdp_clip` starts, and patches it once it imports torch.

The child may run another Python, in which fsdp_clip is not installed.
"""

import os
import sys

from fsdp_clip_import_hook import AfterImport  # type: ignore[import-not-found]

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _import_fsdp_clip(_torch: object) -> None:
    if "fsdp_clip" in sys.modules:  # it is the one that imports torch
        return
    import importlib.util

    path = os.path.join(os.path.dirname(os.path.dirname(_FOLDER)), "__init__.py")
    spec = importlib.util.spec_from_file_location("fsdp_clip", path)
    assert spec and spec.loader
    module = sys.modules["fsdp_clip"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # such as a torch that is too old. The child goes on as it is.
        del sys.modules["fsdp_clip"]
        sys.stderr.write(f"fsdp_clip cannot patch {sys.executable}: {error!r}\n")
    else:
        _adopt(module)


def _adopt(_fsdp_clip: object) -> None:
    from fsdp_clip._audit.patch import patch_this_child

    patch_this_child()


AfterImport("torch", _import_fsdp_clip)
AfterImport("fsdp_clip", _adopt)

# Make way for the user's own. If there is none, Python ignores the ImportError, as it would have.
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
