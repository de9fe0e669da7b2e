import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from .support.harness import RankFailure, run_ranks


def _rank_times(device, factor):
    return dist.get_rank() * factor


def _fail_on_last(device):
    if dist.get_rank() == 1:
        raise KeyError("the planted fault")
    time.sleep(100)


def _hang_on_last(device):
    time.sleep(100)


def _graphs(device):
    return counters["stats"]["unique_graphs"]


def test_a_rank_does_not_count_what_earlier_tests_have_compiled():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert _graphs(None) > 0 and run_ranks(1, _graphs, backend=None) == [0]


def test_results_come_back_in_rank_order():
    assert run_ranks(3, _rank_times, 2) == [0, 2, 4]


def test_a_failing_rank_shows_its_traceback_and_ends_the_others():
    with pytest.raises(RankFailure, match=r"(?s)rank 1:.*_fail_on_last.*the planted fault"):
        run_ranks(2, _fail_on_last)
    assert not multiprocessing.active_children()


def test_a_hang_fails_at_the_deadline():
    with pytest.raises(RankFailure, match=r"ranks \[0, 1\] were still running after 1 s"):
        run_ranks(2, _hang_on_last, backend=None, deadline=1)
    assert not multiprocessing.active_children()
