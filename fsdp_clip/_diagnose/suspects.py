"""Tell which ranks stand out from their peers, by the norms that `blame` has measured."""

from __future__ import annotations

import math
import socket
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import torch

from .._ranks import exchange
from .._ranks.axis import this_rank, world_size
from .._ranks.collectives import Hop
from .blame import Measurement

_FACTOR = 3  # a suspect's norm is above this many times the median of its peers'
_SHOWN = 5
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
        lowest = [min(axis.ranks) for axis in mine.axes if not axis.foreign] or [rank]
        own = _UNMEASURED if norm is None else norm, lowest[0], lowest[-1]
        table[:, rank] = table.new_tensor(own)
    all_norms, firsts, seconds = exchange.largest(table, hops)

    norms = {r: norm for r, norm in enumerate(all_norms.tolist()) if not norm < 0}
    # Peers average with each other, along one axis or two. The corner of that mesh names them.
    corners = seconds.long()[firsts.long().clamp(min=0)].tolist()
    peers: dict[int, dict[int, float]] = defaultdict(dict)
    for peer, norm in norms.items():
        peers[corners[peer]][peer] = norm
    suspects = {r: median for each in peers.values() for r, median in _suspects(each).items()}

    own_host = [(rank, socket.gethostname())] if rank in suspects else []
    hosts = dict(sorted(exchange.union(own_host, hops))) if suspects else {}
    lines = _lines(suspects, norms, hosts)
    if unmeasured := int((all_norms == _UNMEASURED).sum()):
        lines.append(
            f"The gradients of {unmeasured} ranks came before blame had its hooks on them."
        )
    return Verdict(norms, sorted(suspects), list(dict.fromkeys(hosts.values())), lines)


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


def _lines(
    suspects: dict[int, float | None], norms: dict[int, float], hosts: dict[int, str]
) -> list[str]:
    lines = []
    for rank in sorted(suspects)[:_SHOWN]:
        median = suspects[rank]
        others = "" if median is None else f", and its peers' median is {median:.4g}"
        lines.append(
            f"Suspect: rank {rank} on {hosts.get(rank, 'an unknown host')}. Its own gradient has "
            f"the norm {norms[rank]:.4g}{others}."
        )
    if len(suspects) > _SHOWN:
        lines.append(f"({len(suspects) - _SHOWN} more suspects)")
    if norms and not suspects:
        lines.append("No rank stands out from its peers.")
    return lines
