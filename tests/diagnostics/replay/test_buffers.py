"""After a fault that vanishes the buffers have seen one forward, and after one that repeats none."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization.observer import PerChannelMinMaxObserver
from torch.distributed.tensor import Shard, distribute_tensor

from fsdp_clip import GradClipper

from ...support.layouts import mesh_of
from ...support.watch import Watch
from .jobs import buffer_bits

LARGE = 100_000


class Stateful(nn.Module):
    def __init__(self, value, update):
        super().__init__()
        self.weight, self.update = nn.Parameter(torch.ones(1)), update
        self.register_buffer("state", value)

    def forward(self, x):
        self.update(self, x)
        return x * self.weight


def _step(model, clipper, data, bad_runs):
    factors = [math.nan] * bad_runs + [1]

    def closure():
        (model(data) * factors.pop(0)).sum().backward()

    return clipper.step([], closure=closure)


def _beside_a_twin(model, data):
    twin, clipper = copy.deepcopy(model), GradClipper(model, 1.0)
    for bad_runs in (2, 1, 0, 2, 0, 1):
        if bad_runs < 2:
            twin(data)
        assert bool(_step(model, clipper, data, bad_runs).skipped) == (bad_runs == 2)
        assert buffer_bits(model) == buffer_bits(twin)


UPDATES = {
    "in place": lambda module, x: module.state.add_(1),
    "through data": lambda module, x: module.state.data.add_(1),
    "assigned": lambda module, x: setattr(module, "state", module.state + 1),
    "data assigned": lambda module, x: setattr(module.state, "data", module.state + 1),
    "constant": lambda module, x: None,
}


@pytest.mark.parametrize("size", [(), (3,), (LARGE,)])
@pytest.mark.parametrize("update", UPDATES)
def test_however_a_buffer_changes(device, update, size):
    model = Stateful(torch.zeros(size), UPDATES[update]).to(device)
    _beside_a_twin(model, torch.ones(1, device=device))


def test_torchs_own_modules_with_buffers():
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    model = nn.Sequential(spectral, nn.BatchNorm1d(3), PerChannelMinMaxObserver(ch_axis=1))
    _beside_a_twin(model, torch.randn(4, 3))


def test_a_large_batch_norm_that_begins_in_eval_mode():
    model, data = nn.BatchNorm1d(LARGE).eval(), torch.randn(2, LARGE)
    clipper, before = GradClipper(model, 1.0), buffer_bits(model)
    _step(model, clipper, data, 0)
    _step(model.train(), clipper, data, 2)
    assert buffer_bits(model) == before


def test_a_large_buffer_that_changes_late_or_between_steps():
    model = Stateful(torch.zeros(LARGE), UPDATES["constant"])
    clipper = GradClipper(model, 1.0)
    _step(model, clipper, torch.ones(1), 0)
    model.load_state_dict({"weight": model.weight, "state": torch.full((LARGE,), 5.0)})
    model.update = UPDATES["in place"]
    _step(model, clipper, torch.ones(1), 1)
    assert model.state.unique().tolist() == [6]


@pytest.mark.parametrize("size", [3, LARGE])
def test_new_memory_at_a_buffers_old_address_is_a_change(size):
    """An allocator hands out the address that it has just got back."""
    memory = bytearray(4 * size)

    def reallocate(module, x):
        module.state.data = torch.frombuffer(memory, dtype=torch.float32).add_(1)
        taken.append(module.state.data)

    model = Stateful(torch.frombuffer(memory, dtype=torch.float32), UPDATES["constant"])
    clipper, taken = GradClipper(model, 1.0), []
    _step(model, clipper, torch.ones(1), 0)
    model.update = reallocate
    _step(model, clipper, torch.ones(1), 2)
    assert model.state.unique().tolist() == [0]
    assert taken[0].unique().tolist() == [2], "that memory may be a batch's"


def test_a_late_write_that_nothing_counts_gives_a_warning_and_no_stale_values():
    model = Stateful(torch.zeros(LARGE), UPDATES["constant"])
    clipper = GradClipper(model, 1.0)
    _step(model, clipper, torch.ones(1), 0)
    model.update = UPDATES["through data"]
    _step(model, clipper, torch.ones(1), 0)
    with pytest.warns(UserWarning, match="'state' was taken for a constant"):
        _step(model, clipper, torch.ones(1), 2)
    assert model.state.unique().tolist() == [2]
    _step(model, clipper, torch.ones(1), 2)
    assert model.state.unique().tolist() == [2]


@pytest.mark.parametrize("bad_runs", [1, 2])
def test_a_table_that_grows_stays_in_step_with_its_noted_length(bad_runs):
    def grow(module, x):
        if len(x) > module.length:
            module.length, module.state = len(x), torch.arange(len(x))
        assert len(module.state) >= len(x)

    model = Stateful(None, grow)
    model.length, clipper = 0, GradClipper(model, 1.0)
    for length in (2, 4):
        _step(model, clipper, torch.ones(length), bad_runs)
        _step(model, clipper, torch.ones(length), 0)
    assert model.length == 4


def test_a_buffer_that_takes_the_batchs_memory_does_not_spoil_it():
    model = Stateful(torch.zeros(2), lambda module, x: setattr(module.state, "data", x))
    _step(model, GradClipper(model, 1.0), data := torch.ones(2), 2)
    assert (data.tolist(), model.state.tolist()) == ([1, 1], [0, 0])


def _made_in_inference_mode(size):
    with torch.inference_mode():
        return torch.ones(size)


CONSTANTS = {
    "expanded": lambda size: torch.ones(1).expand(size),
    "inference": _made_in_inference_mode,
    "nan": lambda size: torch.full((size,), math.nan),
    "sparse": lambda size: torch.ones(size).to_sparse(),
    "meta": lambda size: torch.ones(size, device="meta"),
    "bool": lambda size: torch.ones(size, dtype=torch.bool),
    "float8": lambda size: torch.ones(size).to(torch.float8_e4m3fn),
    "complex": lambda size: torch.ones(size, dtype=torch.complex64).conj(),
    "empty": lambda size: torch.ones(size, 0),
}


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("kind", CONSTANTS)
def test_a_constant_is_never_written_to(kind, size):
    model = Stateful(constant := CONSTANTS[kind](size), UPDATES["constant"])
    clipper = GradClipper(model, 1.0)
    version = None if kind == "inference" else constant._version
    for bad_runs in (2, 1):
        _step(model, clipper, torch.ones(1), bad_runs)
    assert model.state is constant and (version is None or constant._version == version)


def test_a_normal_step_reads_no_large_constant_and_copies_the_small_ones_at_once():
    norms = (nn.BatchNorm1d(2) for _ in range(20))
    model = nn.Sequential(Stateful(torch.zeros(LARGE), UPDATES["constant"]), *norms)
    clipper, data = GradClipper(model, 1.0), torch.randn(3, 2)
    _step(model, clipper, data, 0)
    _step(model, clipper, data, 1)
    with Watch(keep=True) as watch:
        _step(model, clipper, data, 0)
    tensors = torch.utils._pytree.tree_leaves([args for _, args, _ in watch.calls])
    assert max(t.numel() for t in tensors if isinstance(t, torch.Tensor)) < LARGE
    assert watch.computing[:2] == ["_foreach_copy_"] * 2  # one for each dtype
    assert watch.computing.count("clone") < 20


def _sharded_buffers(device):
    mesh = mesh_of(device, dp=2)
    for size in (4, LARGE):
        state = distribute_tensor(torch.zeros(size, device=device), mesh, [Shard(0)])
        model = Stateful(state, UPDATES["in place"]).to(device)
        clipper = GradClipper(model, 1.0, process_group=dist.group.WORLD)
        for bad_runs in (0, 1, 2, 1):
            _step(model, clipper, torch.ones(1, device=device), bad_runs)
        assert model.state.full_tensor().unique().tolist() == [3]


def test_dtensor_buffers(ranks):
    ranks(2, _sharded_buffers)
