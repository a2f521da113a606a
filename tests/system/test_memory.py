"""A job's memory limit, and the memory that a trainer gives back."""

import gc
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
from small_runs import CASES, trained

import hotloop as hl
from hotloop.errors import CapacityError
from hotloop.replay import budget
from hotloop.system import cgroups
from hotloop.system.devices import free_bytes

MB, CPU = 2**20, torch.device("cpu")


def v2(limit, used=0, cache=0):
    stat = (
        f"file {(cache + 7) * MB}\nshmem {7 * MB}\nactive_file {cache * MB // 4}\ninactive_file {cache * MB * 3 // 4}"
    )
    return {"memory.max": limit * MB if limit else "max", "memory.current": used * MB, "memory.stat": stat}


def v1(limit, used=0, cache=0):
    stat = f"inactive_file 0\ntotal_active_file {cache * MB // 4}\ntotal_inactive_file {cache * MB * 3 // 4}"
    limit = limit * MB if limit else 2**63 - 4096
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used * MB, "memory.stat": stat}


JOBS = {
    "v2": ("0::/slurm/job", {"slurm": v2(None), "slurm/job": v2(2048, 1000, 400)}, 1448),
    "other ranks": ("0::/job/task0", {"job": v2(2048, 1900), "job/task0": v2(1024, 100)}, 148),
    "container": ("0::/", {"": v2(2048, 48)}, 2000),
    "over": ("0::/job", {"job": v2(100, 101)}, 0),
    "no limit": ("0::/job", {"job": v2(None, 900), "neighbour": v2(1)}, 500_000),
    "v1": (
        "5:cpu:/x\n4:memory:/job/step\n0::/",
        {"memory/job": v1(2048, 1000, 400), "memory/job/step": v1(None)},
        1448,
    ),
    "v1 container": ("4:memory:/docker/ab", {"memory": v1(2048, 48)}, 2000),
    "nested in it": ("4:memory:/docker/ab/job", {"memory": v1(2048, 48), "memory/job": v1(64, 4)}, 60),
    "not Linux": (None, {}, 500_000),
}


@pytest.fixture
def in_job(tmp_path, monkeypatch):
    def enter(membership, groups):
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500_000 * MB))
        if membership:
            cgroups.MEMBERSHIP.write_text(f"{membership}\n")
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / group / name).write_text(f"{value}\n")

    return enter


@pytest.mark.parametrize("job", JOBS)
def test_free_memory_is_the_tightest_limit_less_what_is_in_use(in_job, job):
    membership, groups, expected = JOBS[job]
    in_job(membership, groups)
    assert free_bytes(CPU) == expected * MB


def test_a_replay_that_would_pass_the_limit_is_refused(in_job):
    in_job(*JOBS["other ranks"][:2])
    with pytest.raises(CapacityError, match="limit on this job"):
        hl.Trainer("CartPole-v1", hl.DQN(capacity=10**7), device="cpu", progress=False)


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_garbage_is_collected_before_a_replay_is_refused(monkeypatch, no_collection):
    dropped = torch.nn.Module()
    dropped.cycle = [dropped]
    dropped = weakref.ref(dropped)
    monkeypatch.setattr(budget, "free_bytes", lambda device: 10 if dropped() else 100)
    assert budget.fit_capacity(50, lambda rows: rows, CPU) == 50


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in CASES), ("dqn", {"precision": "bfloat16"})])
def test_a_closed_and_dropped_trainer_is_freed_at_once(name, options, tmp_path, no_collection):
    with trained(name, "cpu", 40, run_dir=tmp_path, tensorboard=False, **options) as run:
        run.save(tmp_path / "checkpoint")
    parts = [weakref.ref(part) for part in (run.env, *run.agent.modules(), *run.agent.buffers())]
    del run
    assert [type(part()) for part in parts if part() is not None] == []
