"""The counting rule and the outlier, in plain Python."""

import math
from statistics import median


def off_in(block, peer_sets):
    """`block` has a list of norms by rank for each step."""
    off = set()
    for peers in peer_sets:
        rows = [[row[rank] for rank in peers] for row in block]
        rows = [row for row in rows if all(map(math.isfinite, row))]
        if len(peers) == 2:
            wins = sum(a > 2 * b for a, b in rows), sum(b > 2 * a for a, b in rows)
            tosses = sum(wins)
            chance = sum(math.comb(tosses, k) for k in range(max(wins), tosses + 1)) / 2**tosses
            off.update(peers if 2 * chance < 1e-5 else ())
        if len(peers) < 3 or not rows:
            continue
        middles = [median(row) for row in rows]
        for is_off in (lambda x, m: x > 1.5 * m, lambda x, m: x < m / 1.5):
            counts = [sum(map(is_off, own, middles)) for own in zip(*rows, strict=True)]
            steps, p = len(rows), sum(counts) / (len(rows) * len(peers))
            chances = [
                math.comb(steps, k) * p**k * (1 - p) ** (steps - k) for k in range(steps + 1)
            ]
            for rank, count in zip(peers, counts, strict=True):
                if count >= 10 and len(peers) * sum(chances[count:]) < 1e-5:
                    off.add(rank)
    return off


def named_in(stream, peer_sets):
    """By step, the ranks that are named then."""
    named, before = {}, set()
    for end in range(20, len(stream) + 1, 20):
        off = off_in(stream[end - 20 : end], peer_sets)
        if off - before:
            named[end] = sorted(off - before)
        before = off
    return named


def ratios_of(norms, peer_sets):
    """By rank, its norm over the median of its other peers."""
    return {
        rank: norms[rank] / median(norms[other] for other in peers if other != rank)
        for peers in peer_sets
        for rank in peers
    }
