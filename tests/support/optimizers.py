"""Optimizers that move the weights even without gradients, as some popular ones do."""

import torch


class Eager(torch.optim.Optimizer):
    """Like the first Muon it takes a missing gradient for zero, and like a schedule-free optimizer
    it goes by a count of its steps."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                grad = torch.zeros_like(param) if param.grad is None else param.grad
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                with torch.no_grad():
                    param.sub_(momentum.mul_(0.9).add_(grad), alpha=group["lr"] / group["count"])
        return loss


class TwoPasses(torch.optim.SGD):
    """Sharpness-aware minimisation, in one step that runs its closure twice."""

    def step(self, closure=None):
        loss, params = closure(), [p for group in self.param_groups for p in group["params"]]
        offsets = [0.05 * param.grad for param in params]
        for param, offset in zip(params, offsets, strict=True):
            param.data += offset
        closure()
        for param, offset in zip(params, offsets, strict=True):
            if param.grad is not None:
                param.data -= offset
        super().step()
        return loss


class TwoSteps(torch.optim.SGD):
    """It has the methods by which most implementations of that method are driven."""

    def first_step(self):
        raise AssertionError("it should have been refused")

    second_step = first_step
