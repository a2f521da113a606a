"""Two real ranks, on the loopback address."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from toys import assert_same, random_play, small_dqn, trainer

import hotloop as hl
from hotloop.errors import RankError
from hotloop.io.descriptions import Task
from hotloop.replay import Transitions
from hotloop.system.ranks import Ranks
from hotloop.training.shards import shard_of

pytestmark = pytest.mark.xdist_group("ranks")


def on_two_ranks(script, *args):
    here = Path(__file__).parent
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", here / script, *args]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environ = os.environ | {"PYTHONPATH": str(here.parent), "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environ, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = on_two_ranks("on_ranks.py", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "flash", "fmq", "mpc"])
def test_ranks_keep_the_same_policy_on_their_own_data_and_resume_exactly(folder, name):
    first, second = (load_file(folder / f"{name}-{rank}") for rank in (0, 1))
    shared = [key for key in first if key.startswith(("controller.", "optimizer.", "critic_optimizer."))]
    shared = [key for key in shared if "running_" not in key]  # BatchNorm's statistics are each rank's own
    assert any(first[key] > 0 for key in shared if key.endswith("steps")) and all(
        torch.equal(first[key], second[key]) for key in shared
    )
    assert not any(torch.equal(first[key], second[key]) for key in first if key.endswith("tree/obs"))
    for rank, state in enumerate((first, second)):
        assert_same(load_file(folder / f"{name}-resumed-{rank}"), state)
    assert hl.load_metrics(folder / name)["steps"].tolist()[-5:] == [64, 128, 136, 192, 256]


def test_the_first_rank_validates_for_all(folder):
    assert_same(load_file(folder / "bc-0"), load_file(folder / "bc-1"))
    losses = hl.load_metrics(folder / "bc")["validation_loss"].tolist()
    assert len(set(losses)) == 4 and hl.load_policy(folder / "bc" / "best")


def test_sums_are_right(folder):
    for rank in (0, 1):
        totals = load_file(folder / f"sums-{rank}")
        assert totals.pop("largest") == -4 and len(totals) == 4
        assert_same(totals, {size: 3 * torch.arange(int(size), dtype=torch.float64) for size in totals})


def test_an_optimiser_that_is_built_late_averages_too_and_one_that_cannot_is_noticed(folder):
    first, second = (load_file(folder / f"late-{rank}") for rank in (0, 1))
    assert_same(first, second)
    assert "weights differ" in (folder / "drift-0").read_text()


def test_normalisers_see_every_rank(folder):
    assert load_file(folder / "ppo-0")["controller.normalizer.parts.0.count"] == 256


def test_the_gradient_is_that_of_one_process_on_the_joined_batch(folder):
    parts = [load_file(folder / f"gradient-{rank}") for rank in (0, 1)]
    joined = {key: torch.cat([part[key] for part in parts]) for key in Transitions._fields[:5]}
    agent = trainer("CartPole-v1", small_dqn()).agent
    agent.replay.draw = lambda size: Transitions(*joined.values(), None, torch.arange(32), torch.ones(32))
    agent.update()
    assert not torch.equal(parts[0]["obs"], parts[1]["obs"])
    assert_same(parts[0]["gradient"], agent.optimizer.mean, 1e-7)


def test_different_settings_are_refused_and_one_rank_stops_all(folder):
    for rank in (0, 1):
        assert "gamma is 0.9 on rank 0 and 0.91 on rank 1" in (folder / f"refused-{rank}").read_text()
        assert (folder / f"stopped-{rank}").read_text() == "128"


@pytest.mark.parametrize(
    ("name", "rank", "cause"), [("simulator", 1, "64 the simulator died"), ("on_log", 0, "50 save needs every rank")]
)
def test_a_failure_on_one_rank_stops_and_saves_both(folder, name, rank, cause):
    assert (folder / f"{name}-{rank}").read_text().startswith(cause)
    assert "Another rank has failed" in (folder / f"{name}-{1 - rank}").read_text()
    assert hl.load_policy(folder / name, device="cpu").act([0.0]) in (0, 1)


def test_a_lost_rank_stops_the_other_and_leaves_a_checkpoint_whose_policy_opens_anywhere(folder):
    assert "Another rank has died" in (folder / "survivor").read_text()
    assert hl.load_policy(folder / "lost/checkpoint", device="cpu").act([0.0] * 4) in (0, 1)
    with pytest.raises(RankError, match=r"saved by 2 rank\(s\)"):
        hl.Trainer.load(folder / "lost/checkpoint")


def test_a_rank_that_waits_inside_a_graph_is_ended_and_says_where(tmp_path):
    done = on_two_ranks("hung_rank.py", tmp_path)
    assert done.returncode != 0
    assert (tmp_path / "stuck-0").exists() and (tmp_path / "stuck-1").exists()  # so both outlived the slow callback
    assert "no progress for 3 seconds" in done.stderr and "hung_rank.py" in done.stderr


def test_shards_hold_each_transition_once():
    dataset = random_play(episodes=3)
    task = Task(dataset.observation_space, dataset.action_space)
    shards = [shard_of(dataset, task, Ranks(rank, 7)) for rank in range(7)]
    successors = torch.cat([shard.obs[shard.live.nonzero()[:, 0] + 1] for shard in shards])
    assert_same(successors, dataset.transitions().next_obs)
