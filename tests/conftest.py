import pytest
import torch

pytest.register_assert_rewrite("tests.support", "tests.integrations.training")

from .support.harness import GPUS, run_ranks  # noqa: E402

torch.set_num_threads(1)  # a thread pool would not survive the harness's fork


# What --quick leaves out, beside the tests that are marked as slow.
SLOW_FILES = (
    "tests/integrations",
    "tests/functions/test_compiled.py",
    "tests/core/test_triton.py",
    "tests/audit/test_command.py",
    "tests/audit/test_launchers.py",
    "tests/audit/test_matrix.py",
    "tests/audit/test_olmo_core.py",
    "tests/audit/test_scripts.py",
    "tests/test_examples.py",
    "tests/test_package.py",
)


def pytest_ignore_collect(collection_path, config):
    is_slow = collection_path in [config.rootpath / path for path in SLOW_FILES]
    return True if is_slow and config.getoption("--quick") else None


def pytest_collection_modifyitems(config, items):
    left_out = {"slow", "gpu"} if config.getoption("--quick") else set() if GPUS else {"gpu"}
    items[:] = [item for item in items if left_out.isdisjoint(item.keywords)]


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out the frameworks, the compilers, the examples and other slow tests",
    )
    parser.addoption(
        "--share-gpu",
        action="store_true",
        help="with too few GPUs, let nccl ranks share them and talk over loopback sockets",
    )


def _runner(backend, config):
    def run(world, function, *args, **options):
        needed = 1 if config.getoption("--share-gpu") else world
        if "nccl" in backend and needed > GPUS:
            pytest.skip(f"nccl needs {needed} GPU(s) here, and there are {GPUS}")
        return run_ranks(world, function, *args, backend=backend, **options)

    return run


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    """`ranks(n, function, *args)` runs `function(device, *args)` on n processes."""
    return _runner(request.param, request.config)


@pytest.fixture(params=[pytest.param("nccl", marks=pytest.mark.gpu)])
def gpu_ranks(request):
    return _runner(request.param, request.config)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For tests in this process, without a process group."""
    return torch.device(request.param)
