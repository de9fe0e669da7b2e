"""Training loops as people write them, drawn at random, each beside plain torch in float64."""

import contextlib
import math
import random
import warnings

import torch
from torch import nn

from fsdp_clip import GradClipper

from ..support.oracle import assert_same_weights, near

MAX_NORM, ITERATIONS = 2.0, 8
REFUSALS = ("has not been updated since", "has already unscaled another optimizer")


class Setup:
    """One or two models and optimizers, and their twins. Each part has one linear layer."""

    def __init__(self, draw):
        self.draw, self.events = draw, []
        count = draw.choice([1, 2, 2])
        self.is_one_model = count == 1 or draw.random() < 0.5
        torch.manual_seed(draw.randrange(1000))
        self.parts = [nn.Linear(3, 1) for _ in range(count)]
        self.twins = [nn.Linear(3, 1).double() for _ in range(count)]
        for twin, part in zip(self.twins, self.parts, strict=True):
            twin.load_state_dict(part.state_dict())
        # SGD's update shows a wrong scale. So does Adam's with such an epsilon.
        fused = draw.random() < 0.3
        self.optimizers, self.twin_optimizers = (
            [
                torch.optim.Adam(part.parameters(), 1.0, eps=10.0, fused=True)
                if fused
                else torch.optim.SGD(part.parameters(), 0.1, momentum=0.5)
                for part in parts
            ]
            for parts in (self.parts, self.twins)
        )
        self.scaler = None
        if draw.random() < 0.8:
            self.scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=draw.choice([1, 2]))
        self.to_none = draw.random() < 0.7
        self.everyone = list(range(count))

    def loss(self, chosen, bad):
        """The twins take their backward at once. `bad` makes all of these gradients NaN."""
        self.events.append(("backward", chosen, bad))
        rows = torch.randn(2, 3) * (math.nan if bad else 1)
        for index in chosen:
            self.twins[index](rows.double()).square().mean().backward()
        return sum(self.parts[index](rows).square().mean() for index in chosen)

    def twin_clip(self, chosen):
        params = [param for index in chosen for param in self.twins[index].parameters()]
        return torch.nn.utils.clip_grad_norm_(params, MAX_NORM).item()

    def twin_step(self, chosen):
        for index in chosen:
            grads = [param.grad for param in self.twins[index].parameters()]
            if all(grad is not None and grad.isfinite().all() for grad in grads):
                self.twin_optimizers[index].step()

    def zero(self, chosen):
        for index in chosen:
            self.optimizers[index].zero_grad(set_to_none=self.to_none)
            self.twins[index].zero_grad()

    def assert_same_weights(self):
        for part, twin in zip(self.parts, self.twins, strict=True):
            assert_same_weights(part, twin, 1e-4)


class BareLoop(Setup):
    def __init__(self, draw):
        super().__init__(draw)
        self.has_called = False
        self.clippers = [GradClipper(part, MAX_NORM) for part in self.parts]
        if self.is_one_model:
            self.clippers = [GradClipper(nn.ModuleList(self.parts), MAX_NORM)] * len(self.parts)

    def backward(self, chosen, bad):
        loss = self.loss(chosen, bad)
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def iterate(self):
        draw, scaler = self.draw, self.scaler
        bad, was_followed = draw.random() < 0.2, self.has_called
        turns = [[index] for index in draw.sample(self.everyone, len(self.everyone))]
        in_turn = not self.is_one_model and draw.random() < 0.4  # as in a GAN
        if self.is_one_model and draw.random() < 0.3:
            turns = [self.everyone]
        if not in_turn:
            for _ in range(draw.choice([1, 2])):
                self.backward(self.everyone, bad)
        if scaler and not in_turn:
            before = scaler.get_scale(), scaler.state_dict()["_growth_tracker"]
        later, ways = [], []
        for chosen in turns:
            if in_turn:
                self.backward(chosen, bad)
            ways.append(self.turn(chosen, later))
        for chosen in later:
            self.step_by_hand(chosen)
        if scaler and set(ways) != {"step"} and set(ways) != {"drop"}:
            # Before our first call, a step by hand would then go as wrong as in plain torch.
            if (self.to_none or was_followed) and draw.random() < 0.04:
                self.events.append("no update")
                return self.zero(self.everyone)
            scaler.update()
        is_plain = "drop" not in ways and "no update" not in self.events
        if scaler and not in_turn and is_plain:  # one net update
            scale, tracker = before
            grows = tracker + 1 == scaler.get_growth_interval()
            assert scaler.get_scale() == scale * (0.5 if bad else 2 if grows else 1)
        self.zero(self.everyone)

    def turn(self, chosen, later):
        draw, scaler = self.draw, self.scaler
        way = draw.choice(["step"] * 3 + ["before_step"] * 3 + ["by hand", "leave out", "drop"])
        optimizers = [self.optimizers[index] for index in chosen]
        unscales = scaler and way != "drop" and draw.random() < 0.3
        self.events.append((way, chosen, unscales))
        for optimizer in optimizers if unscales else ():
            scaler.unscale_(optimizer)
        if way == "by hand":
            self.step_by_hand(chosen)
        elif way != "drop":
            clipper, self.has_called = self.clippers[chosen[0]], True
            result = (clipper.step if way == "step" else clipper.before_step)(optimizers, scaler)
            expected = self.twin_clip(self.everyone if self.is_one_model else chosen)
            if math.isfinite(expected):
                assert result.total_norm.item() == near(expected, 2e-3)
            if way == "step":
                self.twin_step(chosen)
            elif way == "before_step" and draw.random() < 0.5:
                later.append(chosen)
            elif way == "before_step":
                self.step_by_hand(chosen)
        return way

    def step_by_hand(self, chosen):
        self.events.append(("scaler.step", chosen))
        for index in chosen:
            optimizer = self.optimizers[index]
            grads = [param.grad for param in optimizer.param_groups[0]["params"]]
            if self.scaler:
                self.scaler.step(optimizer)
            elif all(grad is None or grad.isfinite().all() for grad in grads):
                optimizer.step()
            self.twin_step([index])


class AccelerateLoop(Setup):
    def __init__(self, draw):
        from accelerate import Accelerator

        from fsdp_clip.integrations.accelerate import attach

        super().__init__(draw)
        self.accelerator = Accelerator(cpu=True)
        self.accelerator.scaler = self.scaler  # as under fp16, which the CPU is not offered
        self.accelerator.prepare(*[nn.ModuleList(self.parts)] if self.is_one_model else self.parts)
        self.optimizers = [self.accelerator.prepare(each) for each in self.optimizers]
        attach(self.accelerator)
        self.checks_the_norm = draw.random() < 0.4

    def iterate(self):
        draw = self.draw
        turns = [[index] for index in draw.sample(self.everyone, len(self.everyone))]
        in_turn = len(turns) > 1 and draw.random() < 0.3
        if not in_turn:
            self.backward(self.everyone)
            turns = draw.choice([turns, [self.everyone]])
        waiting = []
        for chosen in turns:
            if in_turn:
                self.backward(chosen)
            if self.clip(chosen) or not self.checks_the_norm:
                waiting += chosen
            if in_turn or draw.random() < 0.5:
                self.step(waiting)
        self.step(waiting)
        self.zero(self.everyone)

    def backward(self, chosen):
        loss = self.loss(chosen, bad=self.draw.random() < 0.2)
        if self.scaler or self.draw.random() < 0.7:
            self.accelerator.backward(loss)
        else:
            loss.backward()

    def clip(self, chosen):
        """Returns whether the loop may go on to step."""
        self.events.append(("clip", chosen))
        params = [param for index in chosen for param in self.parts[index].parameters()]
        if self.draw.random() < 0.3:
            self.accelerator.clip_grad_norm_(params, math.inf)
        norm = self.accelerator.clip_grad_norm_(params, MAX_NORM).item()
        assert norm == near(self.twin_clip(chosen), 2e-3)
        return math.isfinite(norm)

    def step(self, waiting):
        self.events.append(("step", list(waiting)))
        for index in waiting:
            self.optimizers[index].step()
            is_bad = not self.twins[index].weight.grad.isfinite().all()
            assert self.optimizers[index].step_was_skipped == is_bad
        self.twin_step(waiting)
        waiting.clear()


def run(kind, seed):
    """Returns whether the loop ran to its end. A refusal must leave the weights right too."""
    loop, finished = kind(random.Random(seed)), False
    try:
        with warnings.catch_warnings(), _until_refused():
            warnings.filterwarnings("ignore", "No gradient to clip")  # an earlier call dropped them
            for _ in range(ITERATIONS):
                loop.iterate()
                loop.assert_same_weights()
            finished = True
        loop.assert_same_weights()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {loop.events[-12:]}") from error
    return finished


@contextlib.contextmanager
def _until_refused():
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        torchs = ("has already been called", "is being called after step", "prior to update")
        if not any(words in str(error) for words in (*REFUSALS, *torchs)):
            raise
