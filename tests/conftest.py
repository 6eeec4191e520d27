import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.measure import has_hopper
from stand_in import StandIn, forget_plans

pytest.register_assert_rewrite("support", "paged", "gradients")

if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each use every core spend their time waiting for each other
    torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), 1))

# A first call compiles, so no example has a deadline.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_teardown():
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # parallel workers share the GPU


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def whole_tiles(monkeypatch):
    """Small problems run as large ones do: in the forward and the backward kernel, and unsplit."""
    monkeypatch.setattr("fa3._attention.choice.DECODE_ROWS", 0)
    monkeypatch.setattr("fa3._attention.choice.prefers_short_forward", lambda _: False)
    monkeypatch.setattr("fa3._attention.kernels.backward.prefers_short_backward", lambda _: False)
    monkeypatch.setattr("fa3._attention.kernels.split.choose_parts", lambda *_: 1)
    monkeypatch.setattr("fa3._attention.kernels.split.SLOTS_PER_WORKER", 0)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def stand_in(monkeypatch):
    """CPU tensors then take the GPU's path, and `stand_in.launches` has what they launch."""
    driver = StandIn()
    driver.forget()
    driver.install(monkeypatch)
    yield driver
    driver.forget()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
