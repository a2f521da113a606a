"""What a CPU does in its own way is hidden from no check, and gives what a card's way gives."""

import pytest
import torch
from toys import assert_same, operations_of, small_dqn, small_fmq, trainer

import hotloop as hl
from hotloop.agents.dqn import DQNAgent
from hotloop.errors import CaptureError
from hotloop.graphs.shortcuts import as_on_a_card, takes_shortcuts
from hotloop.kernels.shortcuts import gelu, where_wanted
from hotloop.nets import MLP
from hotloop.testing import check_agent


def large_batch_through_a_network():
    network, x = MLP(4, (1024,), 1, activation=gelu), torch.ones(2048, 4)  # too wide to be fused
    with torch.no_grad():
        return network(x), operations_of(lambda: network(x))


def test_a_rehearsal_runs_a_large_batch_whole_and_with_torchs_own_gelu():
    torch.manual_seed(0)
    quick, operations = large_batch_through_a_network()
    assert len(operations) > 10
    with as_on_a_card():
        torch.manual_seed(0)
        plain, operations = large_batch_through_a_network()
    assert operations == ["addmm.default", "gelu.default", "addmm.default"]
    assert_same(quick, plain, 1e-5)


def test_check_agent_takes_the_branches_of_a_card():
    class Watching(DQNAgent):
        def update(self):
            seen.add(takes_shortcuts(self.device))
            return super().update()

    class Watched(hl.DQN):
        def build(self, spec, run):
            return Watching(self, spec, run)

    seen = set()
    check_agent(Watched(**vars(small_dqn())), "CartPole-v1", steps=60)
    assert seen == {False}


def test_only_the_kernels_of_the_replay_the_mlp_and_adam_are_opaque_in_an_update():
    run = trainer("CartPole-v1", small_dqn())
    run.train(30)
    assert {name for name in operations_of(run.agent.update) if "." not in name} == {
        "draw",
        "_look_ahead_kernel",
        "write",
        "_mlp_forward",
        "_mlp_backward",
        "adam_step",
    }


def test_the_guard_sees_into_a_chunked_search():
    run = trainer("hotloop/Pendulum-v1", small_fmq(chunk=3))
    run.agent.controller.reward = lambda obs, action: action.sum(1) * action.max().item()
    with pytest.raises(CaptureError, match=r"action.max\(\).item"):
        run.train(3)


@pytest.mark.parametrize("wanted", [[False, False], [False, True]])
def test_rows_that_none_wants_are_skipped_only_by_an_eager_cpu_and_give_the_same(wanted):
    def values():
        calls.append(1)
        return torch.full((2,), 3.0, device="cpu")

    calls, wanted = [], torch.tensor(wanted)
    assert where_wanted(wanted, values).tolist() == [0, 3 * wanted[1]] and len(calls) == wanted.any()
    assert hl.capture(lambda: where_wanted(wanted, values))().tolist() == [0, 3 * wanted[1]]
    assert len(calls) == 1 + wanted.any()


def test_ppo_prepares_a_rollout_in_about_as_many_launches_for_4096_environments_as_for_8(as_on_card):
    def launches(num_envs):
        return len(operations_of(trainer("hotloop/CartPole-v1", hl.PPO(), num_envs=num_envs).agent.prepare))

    assert 0.5 < launches(4096) / launches(8) < 2
