import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester", "tests.selection"]

# A kernel that gives way to its torch reference would pass every comparison with it.
os.environ.setdefault("SHARDQ_KERNELS", "triton")
if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def fallback_allowed(monkeypatch):
    """For the tests of a kernel that gives way."""
    monkeypatch.delenv("SHARDQ_KERNELS")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
