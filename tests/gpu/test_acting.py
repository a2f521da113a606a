"""`Policy.act` and evaluation, captured."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from small_runs import CASES, trained
from torch.overrides import TorchFunctionMode
from toys import assert_same, small_dqn, trainer

import hotloop as hl
from hotloop.policies.acting import MOST_GRAPHS
from hotloop.testing.agreement import graphs_for
from hotloop.trees import tree_map

pytestmark = pytest.mark.usefixtures("as_on_card")


def observations(policy, rows, seed):
    policy.observation_space.seed(seed)
    return tree_map(lambda *parts: np.stack(parts), *(policy.observation_space.sample() for _ in range(rows)))


def captured_graphs(policy):
    return sum(len(function.graphs) for function in policy.graphs.graphs.values())


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:This policy was trained with a mask")
def test_captured_actions_equal_eager_ones_across_sizes_resets_and_training(device, name, deterministic):
    run = trained(name, device, 32, capture=graphs_for(device))
    captured = run.policy.with_options(deterministic=deterministic)
    eager = captured.with_options(capture=False)
    for rows in (3, 1, 3):
        captured.reset(), eager.reset()
        for step in range(12):
            obs, first = observations(eager, rows, step), np.arange(rows) == step - 7
            assert_same(captured.act_batch(obs, first=first), eager.act_batch(obs, first=first))
        run.train(32)
    assert captured_graphs(captured) == (4 if name == "fmq" else 2) and captured_graphs(eager) == 0


def test_a_deep_copy_acts_on_its_own_weights_and_the_flag_reaches_a_captured_policy(device):
    policy = trained("ppo", device, 0, capture=graphs_for(device)).policy
    for _ in range(6):
        greedy = policy.act([1, 0, 0])
    frozen = copy.deepcopy(policy)
    with torch.no_grad():
        policy.controller.network.actor.bias1.add_(0.25)
    assert frozen.act([1, 0, 0]) == greedy and policy.act([1, 0, 0]) == pytest.approx(greedy + 0.5)
    policy.deterministic = False
    assert len({float(policy.act([1, 0, 0])[0]) for _ in range(8)}) > 4


def test_a_reward_of_ones_own_may_read_python_values_that_change(device):
    goal = [2.0]
    policy = trained("fmq", device, 0, capture=graphs_for(device)).policy.with_options(
        search=hl.flow.BestOfN(256), execute=1, reward=lambda obs, action: -(action[:, 0, 0] - goal[0]).abs()
    )
    assert all(policy.act([1, 0, 0]) > 1 for _ in range(6))
    goal[0] = -2.0
    assert policy.act([1, 0, 0]) < -1


def test_a_policy_that_cannot_be_captured_says_so_and_acts_all_the_same(device):
    class Peeking(torch.nn.Module):
        def forward(self, obs):
            return obs / max(1, obs.max().item())

    run = trainer("hotloop/CartPole-v1", small_dqn(encoder=lambda space: Peeking()), device=device, capture=False)
    policy = run.policy.with_options(capture=graphs_for(device))
    with pytest.warns(hl.HotloopWarning, match=r"(?s)acts uncaptured.*obs.max\(\).item"):
        assert_same(run.evaluate(3, policy=policy).returns, run.evaluate(3).returns)
    with pytest.warns(hl.HotloopWarning, match="acts uncaptured") as caught:
        assert len({int(policy.act([0, 0, 1, 0])) for _ in range(6)} | {int(run.policy.act([0, 0, 1, 0]))}) == 1
    assert len(caught) == 1


def test_ever_changing_batch_sizes_do_not_pile_up_graphs(device):
    policy = trained("dqn", device, 0, capture=graphs_for(device)).policy
    for rows in range(1, 2 * MOST_GRAPHS):
        assert len(policy.act_batch(observations(policy, rows, 0))) == rows
    assert len(policy.graphs.graphs) == MOST_GRAPHS


def played_by_hand(policy, env, episodes):
    env = hl.envs.make_env(env, episodes, policy.device)
    obs, returns, playing = env.reset(0)[0], np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        outcome = env.step(policy.act_batch(obs))
        obs, returns = outcome.obs, returns + playing * outcome.reward.cpu().numpy()
        playing &= ~(outcome.terminated | outcome.truncated).cpu().numpy()
    return returns


@pytest.mark.parametrize("name", ["dqn", "ppo", "fmq", "mpc"])
def test_a_captured_evaluation_gives_the_returns_of_a_plain_loop(device, name):
    run = trained(name, device, 32, capture=graphs_for(device))
    assert_same(run.evaluate(5).returns, played_by_hand(run.policy.with_options(capture=False), CASES[name][0], 5))


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("__bool__", "item", "cpu", "tolist")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["ppo", "fmq"])
def test_an_evaluation_on_the_device_runs_little_python_and_seldom_waits(device, name):
    class Counted(hl.envs.Pendulum):
        python_calls = 0

        def step(self, action):
            self.python_calls += 1
            return super().step(action)

    policy, env = trained(name, device, 0, capture=graphs_for(device)).policy, Counted(8, device=device)
    with HostReads() as reads:
        assert hl.evaluate(policy, env, 8).lengths.tolist() == [200] * 8
    assert env.python_calls <= 8 and reads.count <= 16


def test_a_captured_policy_follows_weights_that_have_moved(device):
    policy = trained("ppo", device, 0, capture=graphs_for(device)).policy
    for _ in range(6):
        before = policy.act([1, 0, 0])
    bias = policy.controller.network.actor.bias1
    bias.data = bias.data + 0.25
    assert policy.act([1, 0, 0]) == pytest.approx(before + 0.5)


@pytest.mark.parametrize("capture", [False, True])
def test_a_saved_policy_is_captured_only_if_its_trainer_was(capture, tmp_path):
    trained("ppo", "cpu", 0, capture=capture).policy.save(tmp_path)
    assert (hl.load_policy(tmp_path).graphs.graph_type is not None) == capture
    assert hl.load_policy(tmp_path, capture=False).graphs.graph_type is None


@pytest.mark.parametrize("env", ["hotloop/Pendulum-v1", "Pendulum-v1"])
def test_an_evaluation_leaves_no_graph_behind_even_in_inference_mode(device, env):
    class Counted(graphs_for(device)):
        def _record(self, work):
            alive.append(weakref.ref(graph := super()._record(work)))
            return graph

    alive = []
    policy = trained("ppo", device, 0, capture=False).policy.with_options(capture=Counted)
    gc.disable()
    try:
        with torch.inference_mode():
            hl.evaluate(policy, env, 1)
        assert alive and not any(graph() for graph in alive)
    finally:
        gc.enable()
