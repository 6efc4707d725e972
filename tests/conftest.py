import os
import signal

import pytest
import torch as th
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Tests run side by side, and torch's threads would fight over the cores."""
    th.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """Started as a background job, pytest inherits an ignored SIGINT, which the package leaves ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    # A pass that fell back on torch would agree with torch, and prove nothing.
    config.addinivalue_line("filterwarnings", "error:Torch runs batches:RuntimeWarning")
