"""Under torchrun every rank runs the command. They finish together, through torchrun's own store.

Rank 0 has to hear from the others, as it may be a stage that never clips. And torchrun kills all
ranks when one exits with an error, so none may do that while another still saves a checkpoint.
"""

from __future__ import annotations

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import roll_call, tally
from .tally import Fact

_LONG_WAIT = 30 * 60.0  # seconds, as long as a process group waits by default


class Ranks:
    """Make it before the script runs, which may change the environment."""

    def __init__(self) -> None:
        self.rank, self._size = tally.launchers_rank(), 1
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self._size = int(os.environ["WORLD_SIZE"])
            self._address = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        self._store: Any = None

    def hand_in(self, facts: set[Fact]) -> None:
        if self._size == 1:
            return
        with contextlib.suppress(dist.DistError):  # a job that succeeded must not fail here
            host, port = self._address
            timeout = timedelta(seconds=roll_call.PATIENCE)
            store = dist.TCPStore(host, int(port), timeout=timeout)
            turn = roll_call.own_part_of(store, "commands").add(str(self.rank), 1)
            self._store = roll_call.own_part_of(store, f"command/{turn}")
            self._store.append("facts", tally.as_text(facts))
            self._store.add("finished", 1)

    def all_facts(self, is_patient: bool) -> set[Fact]:
        """Those of the ranks that have finished in time."""
        if self._wait_for("finished", self._size, _LONG_WAIT if is_patient else roll_call.PATIENCE):
            return tally.from_text(self._store.get("facts").decode())
        return set()

    def leave(self, with_error: bool) -> None:
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._store.add("left", 1)
        if with_error:
            self._wait_for("left", self._size, _LONG_WAIT)

    def _wait_for(self, key: str, count: int, seconds: float) -> bool:
        """False if there is no store to ask."""
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                roll_call.wait_until(lambda: self._store.add(key, 0) >= count, seconds)
                return True
        return False
