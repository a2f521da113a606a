"""What only several cards, or another platform, can show: here, the order of the calls that reach torch."""

import atexit
import functools
import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from toys import Walk, small_dqn, trainer

import hotloop as hl
from hotloop.errors import CaptureError, CompileError, DeviceError, EnvError, RankError
from hotloop.graphs import cuda as cuda_graphs
from hotloop.graphs.capture import Captured
from hotloop.graphs.guard import Guard
from hotloop.system import ranks
from hotloop.system.devices import resolve_device
from hotloop.training.signals import Signals
from hotloop.training.turns import Entrant, take_turns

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


class FakeStream:
    """Its work takes `lag` looks at an event before it is done."""

    def __init__(self, fake, index):
        self.fake, self.index, self.awaited, self.lag, self.is_broken = fake, index, [], 0, False

    def wait_stream(self, other):
        self.awaited.append(other)

    def synchronize(self):
        self.fake.calls.append(("wait", self))
        self.fail_if_broken()

    def fail_if_broken(self):
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")


class FakeEvent:
    stream, looks = None, 0

    def record(self, stream):
        self.stream, self.looks = stream, stream.lag
        stream.fail_if_broken()

    def query(self):
        if self.stream is not None:
            self.stream.fail_if_broken()
        self.looks -= 1
        return self.looks < 0


@pytest.fixture
def streams(fake, monkeypatch):
    """The stack of current streams, whose first is the caller's."""
    stack = [FakeStream(fake, 1)]

    @contextmanager
    def stream(stream):
        stack.append(stream)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(torch.cuda, "Stream", lambda index: FakeStream(fake, index))
    monkeypatch.setattr(torch.cuda, "stream", stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stack[-1])
    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda_graphs, "_stream", functools.cache(cuda_graphs._stream))
    return stack


def in_turns_on_the_second_card(*works, env="hotloop/CartPole-v1"):
    """Each work is a generator that stands for a trainer's turns. Gives the errors."""
    trainers = [trainer(env, small_dqn()) for _ in works]
    for each in trainers:
        each.device = SECOND_CARD
    return take_turns([Entrant(*pair, 0) for pair in zip(trainers, works, strict=True)], Signals(), False)


def test_each_run_has_a_stream_of_its_own_and_the_host_waits_for_none_while_another_can_be_fed(fake, streams):
    def work(name, lag):
        for _ in range(3):
            streams[-1].lag = lag
            fake.calls.append((name, streams[-1]))
            yield 0

    assert not in_turns_on_the_second_card(work("slow", 100), work("quick", 1))
    assert fake.names() == ["slow", "quick", "quick", "quick", "slow", "slow", "wait", "wait"]
    slow, quick = ({stream for name, stream in fake.calls if name == own} for own in ("slow", "quick"))
    assert len(slow) == len(quick) == 1 and slow | quick == {stream for _, stream in fake.calls[-2:]}
    assert len({*slow, *quick, *streams}) == 3 and not cuda_graphs._lanes
    assert all(stream.awaited == streams and stream.index == 1 for stream in slow | quick)


def test_a_warm_up_on_the_shared_stream_comes_after_the_work_of_every_run(fake, streams):
    lanes = []

    def work(warms_up):
        lanes.append(streams[-1])
        yield 0
        if warms_up:
            Captured(lambda: lanes.append(streams[-1]), device=SECOND_CARD)()

    assert not in_turns_on_the_second_card(work(True), work(False))
    first, second, side = lanes
    assert {first, second} <= set(side.awaited) and first.awaited[-1] is side and side not in second.awaited


def test_a_simulator_with_streams_of_its_own_stays_on_the_callers_stream(fake, streams):
    seen = []

    def work():
        yield seen.append(streams[-1]) or 0

    assert not in_turns_on_the_second_card(work(), env=Walk(1, "cpu")) and seen == streams


def test_after_a_fault_of_the_card_each_run_still_comes_to_its_own_end(fake, streams):
    def work():
        streams[-1].is_broken = True
        yield 0
        streams[-1].fail_if_broken()

    errors = in_turns_on_the_second_card(work(), work())
    assert ["device-side assert" in str(errors[place]) for place in range(2)] == [True, True]
    assert not cuda_graphs._lanes and len(streams) == 1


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
