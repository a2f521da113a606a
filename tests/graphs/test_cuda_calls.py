"""What only several cards, or another platform, can show: here, the order of the calls that reach torch."""

import atexit
import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from toys import small_dqn, trainer

import hotloop as hl
from hotloop.errors import CaptureError, CompileError, DeviceError, EnvError, RankError
from hotloop.graphs import cuda as cuda_graphs
from hotloop.graphs.capture import Captured
from hotloop.graphs.guard import Guard
from hotloop.system import ranks
from hotloop.system.devices import resolve_device

SECOND_CARD = torch.device("cuda", 1)


class FakeCuda:
    """Notes each call with the device that is current at the time."""

    def __init__(self):
        self.calls, self.current, self.mode = [], 0, 0

    def note(self, name):
        return lambda *args, **kwargs: self.calls.append((name, self.current))

    def names(self):
        return [name for name, _ in self.calls]

    def set_device(self, device):
        self.current = device.index

    @contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def Stream(self, device=None):
        index = self.current if device is None else getattr(device, "index", device)
        return SimpleNamespace(index=index, wait_stream=lambda other: None)

    @contextmanager
    def stream(self, stream):
        self.calls.append(("stream", stream.index))
        yield

    def CUDAGraph(self):
        return SimpleNamespace(**{name: self.note(name) for name in ("register_generator_state", "replay", "reset")})

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        self.calls.append(("capture", stream.index))
        yield

    def get_sync_debug_mode(self):
        return self.mode

    def set_sync_debug_mode(self, mode):
        self.mode = mode


@pytest.fixture
def fake(monkeypatch):
    fake = FakeCuda()
    names = "set_device", "device", "Stream", "stream", "CUDAGraph", "graph", "get_sync_debug_mode"
    for name in (*names, "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(torch.cuda, "current_stream", fake.Stream)
    monkeypatch.setattr(torch.cuda, "synchronize", fake.note("synchronize"))
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", fake.note("workspaces"), raising=False)
    monkeypatch.setattr(cuda_graphs, "_stream", cuda_graphs._stream.__wrapped__)
    monkeypatch.setattr(cuda_graphs, "_alive", type(cuda_graphs._alive)())
    return fake


def captured_on_the_second_card(fake):
    function = Captured(fake.note("work"), [SimpleNamespace(device=SECOND_CARD, _cdata=1)], device=SECOND_CARD)
    for _ in range(4):
        function()
    return function


@pytest.mark.parametrize(("version", "registers"), [("2.11.0", True), ("2.13.0+cpu", True), ("2.14.1", False)])
def test_warm_up_generators_and_capture_all_happen_on_the_graphs_own_card(fake, monkeypatch, version, registers):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    captured_on_the_second_card(fake)
    assert {card for name, card in fake.calls if name != "replay"} == {1} and fake.current == 0
    capture = ["workspaces", *["register_generator_state"] * registers, "capture", "work", "workspaces", "replay"]
    assert fake.names() == ["stream", "work"] * 3 + capture


def test_an_operation_that_waits_for_a_card_is_named_and_the_check_is_switched_off_again(fake, monkeypatch):
    def wait(self):
        if fake.mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    guard = Guard("step", detect_waits=True)
    guard.devices[SECOND_CARD] = None
    with monkeypatch.context() as patch, pytest.raises(CaptureError, match=r"median.default waits for the device"):
        patch.setattr(torch._ops.OpOverload, "__call__", wait)
        guard.run(torch.ops.aten.median.default, (), {})
    assert fake.mode == 0


@pytest.fixture
def join(fake, monkeypatch):
    """Joins as the second of two ranks on CUDA. Gives the ranks, and what was registered to run at exit."""
    at_exit, started, gpus = [], [], ["another GPU"]
    for name, value in {"RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    stubs = {
        "is_nccl_available": lambda: True,
        "is_initialized": lambda: bool(started),
        "init_process_group": lambda *args, **kwargs: started.append(True),
        "new_group": lambda backend, timeout: fake.note(backend)(),
        "get_rank": lambda: 1,
        "get_world_size": lambda: 2,
        "destroy_process_group": fake.note("destroy"),
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(distributed, name, stub)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index))
    monkeypatch.setattr(ranks.Ranks, "gather", lambda self, value: [gpus[0] or value, value])
    monkeypatch.setattr(atexit, "register", lambda function, *args: at_exit.append(lambda: function(*args)))
    monkeypatch.setattr(signal, "alarm", fake.note("alarm"))

    def join(shares_a_gpu=False):
        gpus[0] = None if shares_a_gpu else gpus[0]
        return ranks.join_ranks.__wrapped__(SECOND_CARD), at_exit[-1]

    return join


def test_a_rank_makes_its_card_current_before_nccl_starts_and_frees_its_graphs_before_nccl_ends(fake, join):
    _, leave = join()
    assert ("nccl", 1) in fake.calls
    _still_referred_to = captured_on_the_second_card(fake)
    leave()
    assert fake.names()[-3:] == ["synchronize", "reset", "destroy"]


def test_after_a_lost_rank_nothing_waits_for_the_device_and_the_exit_has_a_deadline(fake, join):
    joined, leave = join()
    _still_referred_to = captured_on_the_second_card(fake)
    with pytest.raises(RankError):
        joined.talk(lambda: torch.ones(1).view(2))
    leave()
    assert fake.names()[-2:] == ["replay", "alarm"]


def test_closing_a_trainer_frees_its_graphs(fake):
    run = trainer("CartPole-v1", small_dqn())
    run.engine.mode.graphs.append(captured_on_the_second_card(fake))
    run.close()
    assert fake.names()[-2:] == ["synchronize", "reset"]


def test_two_ranks_on_one_card_are_refused_before_nccl_starts(fake, join):
    with pytest.raises(RankError, match=r"Ranks 0 and 1 both have GPU 1 "):
        join(shares_a_gpu=True)
    assert "nccl" not in fake.names()


@pytest.mark.parametrize(("visible", "index"), [(8, 5), (1, 0)])
def test_a_rank_takes_its_own_card_also_where_it_sees_no_other(monkeypatch, visible, index):
    monkeypatch.setenv("LOCAL_RANK", "5")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    assert resolve_device("cuda") == torch.device("cuda", index)


@pytest.mark.parametrize("text", ["5min", "0", "nan", ""])
def test_a_timeout_that_is_no_number_of_seconds_is_refused(join, monkeypatch, text):
    monkeypatch.setenv("HOTLOOP_RANK_TIMEOUT", text)
    with pytest.raises(RankError, match="HOTLOOP_RANK_TIMEOUT must be"):
        join()


def test_apples_mps_is_refused_even_where_it_is_present(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(DeviceError, match=r"no float64.*Use device 'cpu'"):
        hl.Trainer("CartPole-v1", hl.DQN(), device="mps")


def test_nccl_doom_and_triton_on_windows_are_refused_with_the_way_out(join, monkeypatch):
    from hotloop.graphs.compiled import require_compiler

    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setitem(sys.modules, "triton", None)
        with pytest.raises(RankError, match=r"NCCL.*WSL 2"):
            join()
        with pytest.raises(EnvError, match=r"Doom.*WSL 2"):
            hl.envs.Doom("VizdoomBasic-v1", device="cpu")
        with pytest.raises(CompileError, match=r"Triton.*WSL 2.*compile=False"):
            require_compiler(SECOND_CARD)
