"""What `get_total_norm` has been given since the last clip. It keeps only ids."""

from __future__ import annotations

from typing import Any

_MOST = 2**17  # a script may measure for ever, and never clip


class Measured:
    def __init__(self) -> None:
        self._by_order: dict[float, set[int]] = {}
        self._scaled: set[int] = set()
        self._is_used = False

    def add(self, tensors: list[Any], order: float) -> None:
        if tensors and tensors[0].requires_grad:  # the norm of the weights, for a log
            return
        if self._is_used or len(self._by_order.get(order, ())) > _MOST:
            self._by_order, self._scaled, self._is_used = {}, set(), False
        self._by_order.setdefault(order, set()).update(map(id, tensors))

    def mark_used(self) -> None:
        """The next measurement is for another clip. Until then, other models may be scaled."""
        self._is_used = True

    def order_of(self, grads: set[int]) -> float | None:
        """None if nothing was measured, or these were measured in several orders."""
        orders = [order for order, ids in self._by_order.items() if ids & grads]
        orders = orders or list(self._by_order)  # it may have been given views of them
        return orders[0] if len(orders) == 1 else None

    def leaves_some_unscaled(self, grads: set[int]) -> bool:
        """Whether more calls are likely to follow the one that has scaled `grads`."""
        self._scaled |= grads
        measured = set().union(*self._by_order.values())
        return bool(measured & self._scaled and measured - self._scaled)
