"""Tell which ranks stand out from their peers, by the norms that `blame` has measured."""

from __future__ import annotations

import math
import socket
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import torch

from .._ranks import exchange
from .._ranks.axis import Axis, this_rank, world_size
from .._ranks.collectives import Hop
from .blame import Measurement

_FACTOR = 3  # a suspect's norm is above this many times the median of its peers'
SHOWN = 5  # suspects in a report
_UNMEASURED, _ABSENT = -1.0, -2.0  # in place of a norm


class Verdict(NamedTuple):
    rank_norms: dict[int, float]
    ranks: list[int]
    hosts: list[str]
    lines: list[str]


NOBODY = Verdict({}, [], [], [])


def verdict(mine: Measurement, is_finite: bool, hops: list[Hop]) -> Verdict:
    """Every rank must call this. It learns three numbers of each rank, and each suspect's host.

    If the step's gradients are finite, a norm that is not is from a batch that the loop dropped.
    """
    rank = this_rank()
    length = int(exchange.largest([world_size()], hops))  # a foreign group may join unlike worlds
    table = torch.full((3, length), _ABSENT, dtype=torch.float64, device="cpu")
    if mine.axes:
        norm = mine.norm(finite_only=is_finite)
        own = _UNMEASURED if norm is None else norm, *lowest_peers(mine.axes)
        table[:, rank] = table.new_tensor(own)
    all_norms, firsts, seconds = exchange.largest(table, hops)

    norms = {r: norm for r, norm in enumerate(all_norms.tolist()) if not norm < 0}
    corners = seconds.long()[firsts.long().clamp(min=0)].tolist()
    peers: dict[int, dict[int, float]] = defaultdict(dict)
    for peer, norm in norms.items():
        peers[corners[peer]][peer] = norm
    suspects = {r: median for each in peers.values() for r, median in _suspects(each).items()}

    sentences = {r: _sentence(norms[r], median) for r, median in suspects.items()}
    hosts, lines = accusation(sentences, hops) if suspects else ([], [])
    if norms and not suspects:
        lines.append("No rank stands out from its peers.")
    if unmeasured := int((all_norms == _UNMEASURED).sum()):
        lines.append(
            f"The gradients of {unmeasured} ranks came before blame had its hooks on them."
        )
    return Verdict(norms, sorted(suspects), hosts, lines)


def lowest_peers(axes: tuple[Axis, ...]) -> tuple[int, int]:
    """Peers average with each other, along one axis or two. The corner of that mesh names them.

    It is the second of these ranks, as the first of them sees it.
    """
    lowest = [min(axis.ranks) for axis in axes if not axis.foreign] or [this_rank()]
    return lowest[0], lowest[-1]


def accusation(suspects: dict[int, str], hops: list[Hop]) -> tuple[list[str], list[str]]:
    """The suspects' hosts, and lines with each one's sentence. Every rank must call this."""
    own_host = [(this_rank(), socket.gethostname())] if this_rank() in suspects else []
    hosts = dict(sorted(exchange.union(own_host, hops)))
    lines = [
        f"Suspect: rank {rank} on {hosts.get(rank, 'an unknown host')}. {suspects[rank]}"
        for rank in sorted(suspects)[:SHOWN]
    ]
    if len(suspects) > SHOWN:
        lines.append(f"({len(suspects) - SHOWN} more suspects)")
    return list(dict.fromkeys(hosts.values())), lines


def _suspects(norms: dict[int, float]) -> dict[int, float | None]:
    """Those among some peers that stand out, each with the median of the others if it has one."""
    found: dict[int, float | None] = {r: None for r, n in norms.items() if not math.isfinite(n)}
    # A norm of 0, as from tied rewards or a masked batch, tells nothing of what is usual.
    ordered = [] if found else sorted(filter(None, norms.values()))
    if (others := len(ordered) - 1) > 0:
        least = _FACTOR * ordered[(others - 1) // 2]
        for rank, norm in norms.items():
            if norm > least:
                own = bisect_left(ordered, norm)
                middle = [ordered[i + (i >= own)] for i in ((others - 1) // 2, others // 2)]
                if norm > _FACTOR * (median := sum(middle) / 2):
                    found[rank] = median
    return found if len(found) < len(norms) else {}


def _sentence(norm: float, median: float | None) -> str:
    others = "" if median is None else f", and its peers' median is {median:.4g}"
    return f"Its own gradient has the norm {norm:.4g}{others}."
