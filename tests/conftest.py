import os
import signal

import pytest
import torch

from hotloop.graphs.shortcuts import as_on_a_card

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore", and would pass it on


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, cases that need CUDA")
    parser.addoption("--compile-all", action="store_true", help="run the cases marked slow or exhaustive too")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks every case that uses a card, so that `-m cuda` finds them all."""
    everything = config.option.compile_all or os.environ.get("HOTLOOP_SLOW_TESTS")
    for item in items:
        if "cuda" in item.fixturenames or ("device" in item.fixturenames and item.callspec.params["device"] == "cuda"):
            item.add_marker(pytest.mark.cuda)
        elif item.get_closest_marker("slow") and not everything:
            item.add_marker(pytest.mark.skip(reason="slow on a CPU: set HOTLOOP_SLOW_TESTS=1"))
        elif item.get_closest_marker("exhaustive") and not config.option.compile_all:
            item.add_marker(pytest.mark.skip(reason="repeats a slow check on more cases: pass --compile-all"))


@pytest.fixture
def cuda(request):
    if not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("needs a CUDA device")
    yield torch.device("cuda", 0)
    try:
        torch.rand(1, device="cuda").item()
    except RuntimeError:  # after a failed capture, every later case in this process would fail too
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist starts another worker
        pytest.exit("CUDA cannot go on in this process. With -n 1, a new one takes over.", 1)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def as_on_card():
    """The CPU takes the branches that a card takes."""
    with as_on_a_card():
        yield
