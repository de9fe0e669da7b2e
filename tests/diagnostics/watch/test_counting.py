"""Simulated: streams of norms from up to 4,096 ranks. test_ranks.py has the real processes."""

import math
import random

import pytest
import torch

from fsdp_clip._diagnostics.watch import OutlierCounts, RankNorms

from ...support.oracle import near
from .formula import named_in, ratios_of


def numbered(peer_sets, world, device):
    peers = torch.zeros(world, dtype=torch.int64)
    for own in peer_sets:
        peers[list(own)] = 1 + min(own)
    return peers.to(device)


def named_by_us(stream, peer_sets):
    tally, named, peers = OutlierCounts(), {}, numbered(peer_sets, stream.size(1), stream.device)
    for step, norms in enumerate(stream, 1):
        tally.add(RankNorms(norms, peers), torch.tensor(True, device=stream.device))
        if step % 20 == 0 and (off := tally.close_block(peers)):
            named[step] = sorted(off)
    return named


def random_sets(rng, world):
    """Of different sizes, interleaved, and with some ranks outside the model."""
    places = [rng.choice([None, 0, 0, 0, 1, 1, 2]) for _ in range(world)]
    sets = [[rank for rank, place in enumerate(places) if place == each] for each in range(3)]
    return [own for own in sets if own]


def borderline_stream(rng, peer_sets, world):
    """Some ranks are off in about as many steps as the rule asks for, and only at times."""
    stream, spread = [], rng.choice([0, 0.1, 0.4])
    for _ in range(5):
        faults = {rng.randrange(world): (rng.choice([0, 0.5, 1.5, 2, 9]), rng.random() + 0.3)}
        faults[0] = 2, rng.choice([0, 1])
        for _ in range(20):
            row = [0.0] * world
            for level, own in enumerate(peer_sets):
                for rank in own:
                    factor, chance = faults.get(rank, (1, 0))
                    norm = 4**level * rng.lognormvariate(0, spread)
                    row[rank] = norm * factor if rng.random() < chance else norm
            if rng.random() < 0.1:
                row[rng.choice(rng.choice(peer_sets))] = rng.choice([math.nan, math.inf])
            stream.append(row)
    return stream


def test_the_rule_is_its_formula(device):
    alarms = 0
    for seed in range(120):
        rng = random.Random(seed)
        world = rng.choice([6, 7, 12, 40])
        peer_sets = random_sets(rng, world)
        stream = torch.tensor(borderline_stream(rng, peer_sets, world), device=device)
        expected = named_in(stream.tolist(), peer_sets)
        assert named_by_us(stream, peer_sets) == expected, seed
        alarms += len(expected)
    assert 100 < alarms < 400  # of 600 blocks, so both answers are common


def test_the_outlier_is_its_formula(device):
    for seed in range(100):
        rng = random.Random(seed)
        peer_sets = [own for own in random_sets(rng, 14) if len(own) > 1]
        inside = {rank for own in peer_sets for rank in own}
        norms = [rng.choice([1, 2, rng.random() * 5]) * (rank in inside) for rank in range(14)]
        given = torch.tensor(norms, dtype=torch.float32, device=device)
        rank, ratio = RankNorms(given, numbered(peer_sets, 14, device)).outlier().tolist()
        ratios = ratios_of(norms, peer_sets)
        assert ratio == near(max(ratios.values())) and ratios[rank] == near(ratio), seed


@pytest.mark.parametrize(
    ("norms", "peer_sets", "expected"),
    [
        ([0, 3], [[1]], [1, 1]),
        ([2, 3], [[0], [1]], [0, 1]),
        ([0, 0, 0], [[0, 1, 2]], [0, 1]),
        ([0, 2, 0], [[0, 1, 2]], [1, math.inf]),
        ([1, math.nan], [[0, 1]], [1, math.nan]),
        ([5, 0, 0, 1, math.inf], [[0, 1, 2], [3, 4]], [4, math.inf]),
    ],
)
def test_the_outlier_without_a_median(device, norms, peer_sets, expected):
    given = torch.tensor(norms, dtype=torch.float32, device=device)
    found = RankNorms(given, numbered(peer_sets, len(norms), device)).outlier()
    assert found.tolist() == near(expected)


def wandering(shape):
    """In each step, another rank spikes a hundredfold, and so does one in twenty of the rest."""
    spikes = torch.rand(shape) < 0.05
    spikes[torch.arange(shape[0]), torch.randint(shape[1], shape[:1])] = True
    return (torch.randn(shape) / 5).exp() * (1 + 99 * spikes)


STREAMS = {
    "narrow": lambda shape: (torch.randn(shape) / 7).exp(),
    "lognormal": lambda shape: torch.randn(shape).exp(),
    "pareto": lambda shape: 1 / (1 - torch.rand(shape)),
    "wandering spikes": wandering,
    "some zeros": lambda shape: torch.rand(shape) * (torch.rand(shape) > 0.3),
    "mostly zeros": lambda shape: torch.rand(shape) * (torch.rand(shape) > 0.7),
    "all spike together": lambda shape: (
        torch.randn(shape) / 3 + 3 * torch.randn(shape[0], 1)
    ).exp(),
}


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4, 8, 64, 4096])
@pytest.mark.parametrize("kind", STREAMS)
def test_normal_ranks_raise_no_alarm(kind, world):
    torch.manual_seed(world)
    stream = STREAMS[kind]((600 if world == 4096 else 2000, world))
    assert named_by_us(stream, [range(world)]) == {}


def test_stages_with_different_norms_raise_no_alarm():
    torch.manual_seed(0)
    stream = wandering((400, 4096)) * 3 ** (torch.arange(4096) % 8)
    assert named_by_us(stream, [range(first, 4096, 8) for first in range(8)]) == {}


@pytest.mark.parametrize("world", [3, 4, 64, 4096])
@pytest.mark.parametrize("factor", [0, 2.5])
def test_a_bad_rank_is_named_once_and_again_after_a_normal_block(world, factor):
    torch.manual_seed(0)
    stream = STREAMS["narrow"]((120, world))
    stream[20:80, 2] *= factor
    stream[100:, 2] *= factor
    assert named_by_us(stream, [range(world)]) == {40: [2], 120: [2]}


@pytest.mark.parametrize("factor", [0, 0.1, 10])
def test_of_two_peers_both_are_named(factor):
    torch.manual_seed(0)
    stream = (torch.randn(100, 4) / 2).exp()
    stream[20:80, 2] *= factor
    assert named_by_us(stream, [[0, 2], [1, 3]]) == {40: [0, 2]}
