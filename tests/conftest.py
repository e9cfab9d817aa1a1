"""Fixtures that every test file shares."""

import os
from pathlib import Path

import pytest
import torch
from support.hardware import portable_kernels


def pytest_configure():
    # Parallel workers that each start a thread per core spend their time waiting on each other.
    # Two threads still exercise the threaded CPU kernels.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(min(2, torch.get_num_threads()))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """With TORCHOPS_TEST_PORTABLE=1, repeats the GPU's `kernels` tests on an older GPU's paths."""
    yield
    marked = item.get_closest_marker("kernels") and item.get_closest_marker("cuda")
    if marked and os.environ.get("TORCHOPS_TEST_PORTABLE") == "1":
        item.add_report_section("call", "note", "Passed as it is. Repeating with portable kernels.")
        torch.manual_seed(0)
        with portable_kernels():
            item.runtest()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs the test once on the CPU and once on the GPU."""
    return torch.device(request.param)


@pytest.fixture
def roomy_gpu():
    """The GPU, for a test that fills much of its memory."""
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    yield torch.device("cuda")
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def test_data():
    """The folder of real-world data, which is not part of the repository."""
    folder = os.environ.get("TORCHOPS_TEST_DATA")
    if not folder:
        pytest.skip("set TORCHOPS_TEST_DATA to the folder of test data")
    if not Path(folder).is_dir():
        pytest.fail(f"TORCHOPS_TEST_DATA is {folder!r}, which is not a folder")
    return Path(folder)


@pytest.fixture(autouse=True)
def _seeded_and_without_tf32():
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
