"""Reach the Python processes that the script starts, through the environment that they inherit.

Python runs the first `sitecustomize` on its path. `startup/` has ours, which ends in `adopt`.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

from .patch import Patch
from .tally import Tally

_VARIABLE = "FSDP_CLIP_COMMAND"


def reach(audit: bool, tally_path: str) -> None:
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ[_VARIABLE] = json.dumps([audit, tally_path])


def adopt() -> None:
    if _VARIABLE in os.environ:
        audit, tally_path = json.loads(os.environ[_VARIABLE])
        Patch(audit, Tally(tally_path))
