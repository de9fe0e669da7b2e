"""Each rule's formula in plain Python floats.

A formula is called with one step's norms, and returns the thresholds and a function that keeps
what it has learnt from them.
"""

import math
import statistics


class ByGroup:
    """For rules whose groups have nothing to do with each other."""

    def __init__(self, make, count):
        self.groups = [make() for _ in range(count)]

    def __call__(self, norms):
        thresholds = [group.threshold(n) for group, n in zip(self.groups, norms, strict=True)]

        def keep():
            for group, n, t in zip(self.groups, norms, thresholds, strict=True):
                if n > 0:
                    group.learn(n, t)

        return thresholds, keep


class ZClip:
    def __init__(
        self, max_norm=1.0, alpha=0.97, z_threshold=2.5, warmup_steps=25, restart_after=None
    ):
        self.cap = math.inf if max_norm is None else max_norm
        self.alpha, self.z, self.steps, self.restart = (
            alpha,
            z_threshold,
            warmup_steps,
            restart_after,
        )
        self.warmup, self.spikes = [], 0

    def target(self, n):
        sigma = math.sqrt(self.variance)
        z = (n - self.mean) / (sigma + 1e-6)
        return (self.mean + self.z**2 * sigma / z, True) if z > self.z else (n, False)

    def threshold(self, n):
        return self.cap if len(self.warmup) < self.steps else min(self.target(n)[0], self.cap)

    def learn(self, n, _):
        if len(self.warmup) < self.steps:
            self.warmup.append(n)
            self.mean, self.variance = (
                statistics.fmean(self.warmup),
                statistics.pvariance(self.warmup),
            )
            return
        t, spike = self.target(n)
        self.mean = self.alpha * self.mean + (1 - self.alpha) * t
        self.variance = self.alpha * self.variance + (1 - self.alpha) * (t - self.mean) ** 2
        self.spikes = self.spikes + 1 if spike else 0
        if self.spikes == self.restart:
            self.warmup, self.spikes = [], 0


class Sigmas:
    def __init__(self, k=6.0, window=128, floor=None):
        self.k, self.window, self.floor, self.values = k, window, floor or 0.0, []

    def threshold(self, n):
        if len(self.values) < 16:
            return math.inf
        recent = self.values[-self.window :]
        mean = statistics.fmean(recent)
        return max(mean + self.k * max(statistics.pstdev(recent), 0.05 * mean), self.floor)

    def learn(self, n, t):
        self.values.append(min(n, t))
        if len(self.values) == 16:
            cap = max(10 * statistics.median_low(self.values), self.floor)
            self.values = [min(value, cap) for value in self.values]


class AutoClip:
    def __init__(self, percentile=10.0, window=1000):
        self.percentile, self.window, self.values = percentile, window, []

    def threshold(self, n):
        recent = sorted([*self.values, *([n] if n > 0 else [])][-self.window :]) or [math.inf]
        low, share = divmod((len(recent) - 1) * self.percentile / 100, 1)
        return recent[int(low)] + (
            share * (recent[int(low) + 1] - recent[int(low)]) if share else 0
        )

    def learn(self, n, _):
        self.values.append(n)


class AdaGC:
    def __init__(
        self, count, ratio=1.04, beta=0.99, warmup_steps=100, warmup_max_norm=1.0, restart_after=25
    ):
        self.ratio, self.beta, self.restart = ratio, beta, restart_after
        self.warmup_left, self.limit = warmup_steps, warmup_max_norm
        self.gamma, self.streaks = [None] * count, [0] * count

    def __call__(self, norms):
        if self.warmup_left:
            factor = min(1, self.limit / total) if (total := math.hypot(*norms)) else 1
            thresholds = [n * factor for n in norms]
        else:
            thresholds = [math.inf if g is None else self.ratio * g for g in self.gamma]

        def keep():
            for index, (n, t) in enumerate(zip(norms, thresholds, strict=True)):
                if n > 0:
                    self.learn(index, n, t)
            self.warmup_left = max(0, self.warmup_left - 1)

        return thresholds, keep

    def learn(self, index, n, t):
        gamma = self.gamma[index]
        if self.warmup_left or gamma is None:
            self.gamma[index] = min(n, t, gamma or math.inf)
            return
        self.gamma[index] = self.beta * gamma + (1 - self.beta) * min(n, t)
        self.streaks[index] = self.streaks[index] + 1 if n > 2 * t else 0
        if self.streaks[index] == self.restart:
            self.gamma[index], self.streaks[index] = n, 0


def formula_of(rule, count):
    name, settings = type(rule).__name__, vars(rule)
    if name == "AdaGC":
        return AdaGC(count, **settings)
    return ByGroup(lambda: globals()[name](**settings), count)


def scale_of(rule, norm, threshold):
    epsilon = 1e-6 if type(rule).__name__ == "ZClip" else 0
    return threshold / (norm + epsilon) if norm > threshold else 1.0
