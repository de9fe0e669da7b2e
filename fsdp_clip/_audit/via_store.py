"""Agree through the key-value store, where a rank that never comes costs a wait and not a hang.

A collective would hang or abort a job whose ranks make different calls. It would also set up a
communicator that the job may have no memory for.
"""

from __future__ import annotations

import os
import pickle
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from .._core.internals import default_store, needed_by
from .._core.layout import this_rank, world_size

_Record = TypeVar("_Record")
_Answer = TypeVar("_Answer")

PATIENCE = 20.0  # seconds. The ranks have just finished a backward together.
_TIME_TO_DECIDE = 120.0

_missed_before: set[tuple[str, int]] = set()  # topics and rounds not worth a long wait again
_excused_in: weakref.WeakSet[Any] = weakref.WeakSet()  # the worlds in which this rank is excused


def has_peers() -> bool:
    """Whether there are other ranks, and a store. A dry run has none, and nor has MPI."""
    return world_size() > 1 and not any(name in dist.get_backend() for name in ("fake", "mpi"))


def own_part_of(store: Any, folder: str = "") -> Any:
    """Our keys in `store`, apart for each attempt: torchrun keeps it when it restarts the ranks."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"fsdp_clip/{attempt}/{folder}", store)


@needed_by("the patch")
def job_store(folder: str = "") -> Any:
    return own_part_of(default_store(), folder)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll, and return False on a timeout. The store's own `wait` would log a stack trace."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.25)
    return True


def is_first(topic: str) -> bool:
    """True on one rank only, of all that ask about `topic`."""
    return not has_peers() or job_store("first").add(topic, 1) == 1


def set_excused(is_excused: bool) -> None:
    """Say whether the gathers of the whole world should go ahead without this rank."""
    if not has_peers() or is_excused == (dist.group.WORLD in _excused_in):
        return
    job_store().add("excused", 1 if is_excused else -1)
    if is_excused:
        _excused_in.add(dist.group.WORLD)
    else:
        _excused_in.discard(dist.group.WORLD)


@dataclass(frozen=True)
class _RoundResult(Generic[_Answer]):
    """What the deciding rank publishes at the end of a round."""

    answer: _Answer
    filled: int  # the ranks that have a record
    absent: int  # those that have none, and no excuse
    came: int  # to this round
    all_came: bool


class StoreGather(Generic[_Record, _Answer]):
    """Each rank hands in a record. One of them reads all, and the others read only its answer.

    Each rank's nth gather on a topic is the same one. It may have several rounds, in which the
    earlier record of a rank stands if it does not come again.

    Args:
        decide: Gets the records, and how many ranks have none.
        size: How many ranks are to come. By default it is the world, less those that are excused.
    """

    def __init__(
        self, topic: str, decide: Callable[[list[_Record], int], _Answer], size: int | None = None
    ) -> None:
        self._topic, self._decide, self._size = topic, decide, size or world_size()
        self._takes_excuses, self._is_alone = size is None, not has_peers()
        self._folder, self._slot, self.round = "", 0, 0
        self._last: _RoundResult[_Answer] | None = None

    @property
    def all_came(self) -> bool:
        """Whether the last round had other ranks, and all that it waited for."""
        return not self._is_alone and self._last is not None and self._last.all_came

    def gather(self, record: _Record) -> _Answer:
        """Hand in `record` for the next round, and return the answer."""
        self.round += 1
        if not self._is_alone:
            self._last = self._take_part(self._enter(record))
            if not self._last.all_came:
                _missed_before.add((self._topic, self.round))
            if self._slot <= self._last.filled:
                return self._last.answer
            self._is_alone = True  # it came too late
        return self._decide([record], self._size - 1)

    def last_answer(self, own: _Answer) -> _Answer:
        """The answer of the latest round. Other ranks may have held more since `own`."""
        if self._is_alone or not has_peers():
            return own
        store = job_store(self._folder)
        return pickle.loads(store.get("last")).answer if store.check(["last"]) else own

    def _enter(self, record: _Record) -> Any:
        """Store the record, and return this round's part of the store."""
        if self.round == 1:
            set_excused(False)
            turn = job_store(self._topic).add(f"turn/{this_rank()}", 1)
            self._folder = f"{self._topic}/{turn}"
            self._slot = job_store(self._folder).add("slots", 1)
        job_store(self._folder).set(f"record/{self._slot}", pickle.dumps(record))
        return job_store(f"{self._folder}/{self.round}")

    def _take_part(self, store: Any) -> _RoundResult[_Answer]:
        """Wait for the others. The first rank to stop waiting decides for all."""

        def is_over() -> bool:
            return bool(store.check(["result"]))

        def have_all_come() -> bool:
            return store.add("came", 0) + self._excused() >= wanted

        wanted = self._last.came if self._last else self._size
        if store.add("came", 1) < wanted:
            # A rank that is excused gets this long too, as it may have found gradients since.
            wait_until(is_over, PATIENCE / 10)
            if (self._topic, self.round) not in _missed_before:
                wait_until(lambda: is_over() or have_all_come(), PATIENCE * 0.9)
        if store.add("decider", 1) == 1:
            self._decide_for_all(store, wanted)
        if not wait_until(is_over, _TIME_TO_DECIDE):
            raise TimeoutError("the rank that compares the records has not answered")
        result = pickle.loads(store.get("result"))
        store.add("read", 1)
        if this_rank() == 0:  # it may host the store, and be about to exit
            wait_until(lambda: store.add("read", 0) >= store.add("came", 0), PATIENCE)
        return result

    def _excused(self) -> int:
        return job_store().add("excused", 0) if self._takes_excuses and self.round == 1 else 0

    def _decide_for_all(self, store: Any, wanted: int) -> None:
        folder = job_store(self._folder)
        if self._last:
            filled, absent, came = self._last.filled, self._last.absent, store.add("came", 0)
            all_came = came >= wanted
        else:
            filled = came = folder.add("slots", 0)
            absent = max(wanted - filled - self._excused(), 0)
            all_came = not absent
        records = folder.multi_get([f"record/{slot + 1}" for slot in range(filled)])
        answer = self._decide(list(map(pickle.loads, records)), absent)
        result = pickle.dumps(_RoundResult(answer, filled, absent, came, all_came))
        folder.set("last", result)
        store.set("result", result)
