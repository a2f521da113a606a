import errno
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Counter, Walk, assert_same, savable_cartpole, small_dqn, small_ppo, trainer

import hotloop as hl
from hotloop.errors import CheckpointError, SpaceError
from hotloop.io import archive
from hotloop.io.descriptions import pack, unpack

load = partial(hl.Trainer.load, device="cpu", progress=False)


def python(script, *args):
    environ = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, "-c", script, *args], env=environ, capture_output=True, text=True)


def test_runs_resumed_in_a_new_process_equal_the_unbroken_ones(tmp_path):
    cases = {
        "mid-episode": (savable_cartpole, small_dqn(frame_stack=2), 202),
        "mid-rollout": (savable_cartpole, small_ppo(recurrent=True), 202),
        "between-episodes": ("Pendulum-v1", small_ppo(rollout_steps=24), 400),
    }
    unbroken = {}
    for name, (env, algorithm, saved_at) in cases.items():
        unbroken[name] = run = trainer(env, algorithm, num_envs=2, total_steps=900)
        run.train(saved_at)
        run.save(tmp_path / name)
        run.train()
    script = """if True:
        import pathlib, sys, toys, hotloop as hl
        for path in pathlib.Path(sys.argv[1]).iterdir():
            run = hl.Trainer.load(path, toys.savable_cartpole if "mid" in path.name else None, device="cpu")
            run.train()
            run.save(path)
    """
    done = python(script, tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    for name, run in unbroken.items():
        run.save(tmp_path / "unbroken")
        ours, theirs = archive.Archive(tmp_path / name), archive.Archive(tmp_path / "unbroken")
        for each in (ours, theirs):
            row = each.manifest["trainer"]["latest_row"]
            each.manifest["trainer"]["latest_row"] = {key: x for key, x in row.items() if "second" not in key}
        assert ours.manifest["trainer"] == theirs.manifest["trainer"]
        for group in ("policy", "rank0"):
            assert_same(ours.read(group), theirs.read(group))


def test_a_tensor_environment_resumes_exactly(tmp_path):
    run = trainer(Walk(4, "cpu"), small_dqn(), total_steps=200)
    run.train(100)
    run.save(tmp_path)
    resumed = load(tmp_path, Walk(4, "cpu"))
    assert resumed.train() | {"steps_per_second": 0} == run.train() | {"steps_per_second": 0}


def test_otherwise_episodes_restart_and_nothing_is_learned_across_the_gap(tmp_path):
    env, runs = partial(Counter, 100), []
    for algorithm in (small_dqn(), small_ppo(minibatch_size=8)):
        run = trainer(env, algorithm, num_envs=1, total_steps=8)
        run.train(4)
        run.save(tmp_path)
        with pytest.warns(hl.HotloopWarning, match="episodes restart"):
            runs.append(load(tmp_path, env))
        runs[-1].train()
    assert runs[0].agent.replay.sample(8).next_obs.flatten().tolist() == [3, 4, 4, 4] * 2
    assert runs[1].agent.rows.truncated.nonzero().tolist() == [[3]]
    assert runs[1].agent.rows.final_value[3] != 0


def test_schedules_carry_on_through_repeated_loads(tmp_path):
    algorithm = small_dqn(epsilon_end=0, epsilon_fraction=1, lr=1e-3)
    run = trainer(savable_cartpole, algorithm, num_envs=8, total_steps=1000)
    run.train(400)
    for _ in range(3):
        run.save(tmp_path)
        run = load(tmp_path, savable_cartpole)
    assert run.agent.controller.epsilon == pytest.approx(0.6) and run.agent.replay.beta == pytest.approx(0.64)
    row = run.train(8)
    assert row["lr"] == pytest.approx(6e-4) and row["updates"] == 97 and run.algorithm.target_interval == 5


def test_the_log_continues_from_the_checkpoint_with_no_row_lost_or_doubled(tmp_path):
    run = trainer(savable_cartpole, small_dqn(), total_steps=40, log_every=10, run_dir=tmp_path)
    run.train(20)
    run.save(tmp_path / "checkpoint")
    run.train(10)
    resumed = load(tmp_path / "checkpoint", savable_cartpole)
    assert hl.load_metrics(tmp_path)["steps"].tolist() == [10, 20, 30]  # loading alone changes nothing
    resumed.train()
    assert hl.load_metrics(tmp_path)["steps"].tolist() == [10, 20, 30, 40]
    assert len((tmp_path / "metrics.1.jsonl").read_text().splitlines()) == 3


@pytest.fixture
def saved(tmp_path):
    run = trainer(savable_cartpole, small_dqn(), total_steps=100)
    run.train(40)
    run.save(tmp_path)
    return run


def test_settings_may_change_but_not_shapes_or_spaces(saved, tmp_path):
    assert load(tmp_path, savable_cartpole, algorithm=small_dqn(lr=0.5, lr_decay=False)).train(4)["lr"] == 0.5
    with pytest.raises(CheckpointError, match="does not fit"):
        load(tmp_path, savable_cartpole, algorithm=small_dqn(hidden=(17,)))
    with pytest.raises(SpaceError):
        load(tmp_path, Counter)


def test_python_objects_are_asked_for_again(saved, tmp_path):
    with pytest.raises(CheckpointError, match="Pass it again as env"):
        load(tmp_path)
    algorithm = small_dqn(encoder=lambda space: torch.nn.Linear(4, 4))
    trainer("gymnasium.envs:CartPole-v1", algorithm).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"your own encoder.*algorithm="):
        hl.load_policy(tmp_path)
    with pytest.raises(CheckpointError, match="Pass it again as env"):  # the id names a module to import
        load(tmp_path, algorithm=algorithm)
    assert hl.load_policy(tmp_path, algorithm=algorithm).act([0.0] * 4) in (0, 1)


def test_a_policy_is_saved_alone(saved, tmp_path):
    with pytest.raises(CheckpointError, match="would destroy"):
        saved.policy.save(tmp_path)
    saved.policy.save(tmp_path / "policy")
    assert hl.load_policy(tmp_path / "policy", device="cpu").value([0.1] * 4) == saved.policy.value([0.1] * 4)
    assert not list(tmp_path.glob("policy/rank*"))
    with pytest.raises(CheckpointError, match="load_policy"):
        load(tmp_path / "policy")


def test_any_damaged_file_is_refused(saved, tmp_path):
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        changed = whole.replace(b'"done": 40', b'"done": 41') if file.suffix == ".json" else whole[:-1] + b"\x55"
        for damaged in (changed, whole[: len(whole) // 2], b""):
            file.write_bytes(damaged)
            with pytest.raises(CheckpointError, match="damaged"):
                load(tmp_path, savable_cartpole)
        file.write_bytes(whole)
    assert load(tmp_path, savable_cartpole).steps == 40


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_foreign_and_newer_checkpoints_are_refused(saved, tmp_path):
    manifest = tmp_path / "hotloop.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": archive.VERSION + 1}))
    with pytest.raises(CheckpointError, match=r"version 3.*Upgrade"):
        load(tmp_path)
    manifest.write_text("[1]")
    with pytest.raises(CheckpointError, match="not written by hotloop"):
        load(tmp_path)
    manifest.write_bytes(pickle.dumps(Explosive()))
    for path in (tmp_path, manifest, tmp_path / "absent"):
        with pytest.raises(CheckpointError):
            hl.load_policy(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_point_of_a_save_leaves_the_old_or_the_new(saved, tmp_path):
    script = """if True:
        import itertools, os, shutil, sys, toys, hotloop as hl
        run = hl.Trainer.load(sys.argv[1], toys.savable_cartpole, device="cpu")
        run.train(20)
        for survived in itertools.count():
            copy = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{survived}")
            if not os.fork():
                calls = itertools.count()
                def die(event, args):
                    if event in ("open", "os.rename", "os.remove") and next(calls) == survived:
                        os._exit(9)
                sys.addaudithook(die)
                run.save(copy)
                os._exit(0)
            finished = os.wait()[1] == 0
            print(hl.Trainer.load(copy, toys.savable_cartpole, device="cpu").steps)
            if finished:
                break
    """
    done = python(script, tmp_path)
    steps = done.stdout.split()
    assert done.returncode == 0 and steps == sorted(steps), done.stderr
    assert steps.count("40") >= 5 and steps.count("60") >= 3


def test_a_full_disk_leaves_the_last_checkpoint_whole(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        saved.save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_large_tensors_go_in_parts_and_zeros_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "PART_BYTES", 400)
    tensors = {"big": torch.cat([torch.randn(50, 10), torch.zeros(500, 10)]), "none": torch.zeros(0, 2)}
    archive.write_archive(tmp_path, {}, {"group": tensors})
    assert len(list(tmp_path.glob("group-*"))) == 5
    into = {name: torch.ones_like(x) for name, x in tensors.items()}
    archive.Archive(tmp_path).read("group", into)
    assert_same(into, tensors)


def test_an_environments_state_keeps_its_types():
    state, tensors = {1: (np.arange(3), np.float32(2)), "list": [None, 2**100, "tensor", torch.ones(1)]}, {}
    assert repr(unpack(json.loads(json.dumps(pack(state, tensors))), tensors)) == repr(state)
    with pytest.raises(CheckpointError, match="holds a set"):
        pack({"seen": {1}}, {})
