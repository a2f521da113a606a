"""Trainers in several threads of one process."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import Counter, assert_same, small_dqn, trainer

from hotloop.errors import HotloopWarning
from hotloop.system.seeds import NetworkRng


def slow_encoder(space):
    time.sleep(0.01)  # which lets the other threads run
    return torch.nn.Linear(1, 4)


def test_the_seed_decides_in_threads_too_and_the_global_generator_does_not_move():
    def train(seed, barrier=None):
        class Meeting(Counter):
            def step(self, action):
                if barrier:
                    barrier.wait(60)
                return super().step(action)

        run = trainer(Meeting, small_dqn(encoder=slow_encoder), seed=seed, num_envs=1, capture=False)
        run.train(24)
        return run.engine.modules().state_dict()

    alone, before = [train(seed) for seed in range(3)], torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(train, range(3), [threading.Barrier(3)] * 3))
    assert_same(together, alone)
    assert torch.equal(torch.get_rng_state(), before)


def test_draws_from_a_generator_that_threads_share_are_warned_of(device):
    first, second = NetworkRng(1, device), NetworkRng(2, device)
    one, other, before = first.as_global(), second.as_global(), torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(one.__enter__).result()
        other.__enter__()
        torch.rand(1, device=device)
        pool.submit(one.__exit__, None, None, None).result()  # first in, first out
        with pytest.warns(HotloopWarning, match="its own process"):
            other.__exit__(None, None, None)
    assert torch.equal(torch.get_rng_state(), before)


def test_within_one_thread_each_generator_keeps_its_own_stream(device):
    def stream(seed):
        generator = torch.Generator(device).manual_seed(seed)
        return [torch.rand(1, generator=generator, device=device).item() for _ in range(2)]

    outer, inner, drawn = NetworkRng(1, device), NetworkRng(2, device), []
    with outer.as_global():
        for _ in range(2):
            drawn.append(torch.rand(1, device=device).item())
            with inner.as_global():
                drawn.append(torch.rand(1, device=device).item())
    assert (drawn[::2], drawn[1::2]) == (stream(1), stream(2))
