import signal

import pytest
import torch

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore", and would pass it on


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, cases that need CUDA")
    parser.addoption("--compile-all", action="store_true", help="on the CPU too, run Inductor on every agent")


@pytest.fixture
def cuda(request):
    if not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("needs a CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")
