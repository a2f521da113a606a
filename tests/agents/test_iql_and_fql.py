"""The two baselines among the examples, with networks replaced by functions whose losses are known."""

import math
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from toys import NESTED, Anything, random_play, trainer

from hotloop.errors import DatasetError, SpaceError
from hotloop.losses import expectile_loss
from hotloop.replay import Transitions
from hotloop.testing import check_agent

EXAMPLES = Path(__file__).parents[2] / "examples"
IQL, FQL = (runpy.run_path(str(EXAMPLES / f"{name.lower()}.py"))[name] for name in ("IQL", "FQL"))
SMALL = {"hidden": (8,), "batch_size": 8, "capacity": 50}
# The first observation is worth 0 and leads to one that is worth 1. The second is worth 4, and is terminal.
BATCH = Transitions(
    obs=torch.tensor([[0.0, 0, 0], [4, 0, 0]]),
    action=torch.tensor([[0.5], [-1.0]]),
    reward=torch.tensor([1.0, 3.0]),
    next_obs=torch.tensor([[1.0, 0, 0], [math.nan, 0, 0]]),
    discount=torch.tensor([0.5, 0.0]),
    next_legal=None,
    indices=None,
    weights=None,
)


def agent_of(settings):
    return trainer(None, settings, dataset=random_play(episodes=1)).agent


def critics(*values):
    return lambda x: torch.tensor(values)[:, None, None].expand(-1, len(x), 1)


def test_the_expectile_loss_weighs_errors_by_their_sign():
    assert expectile_loss(torch.zeros(2), torch.tensor([2.0, -2.0]), 0.7).tolist() == pytest.approx([2.8, 1.2])


def test_iqls_losses():
    agent = agent_of(IQL(**SMALL, reward_scale=2))
    agent.controller.state_value.forward, agent.controller.actor.forward = lambda x: x[:, :1], lambda x: 0 * x[:, :1]
    agent.target_critics.forward, agent.critics.forward = critics(2.0, 5.0), critics(0.0, 1.0)
    losses = {name: loss.item() for name, loss in agent.losses(BATCH).items()}
    surprise = [0.5 * action**2 + 0.5 * math.log(math.tau) for action in (0.5, -1)]
    assert losses == pytest.approx(
        {
            "value_loss": (2.8 + 1.2) / 2,
            "critic_loss": (2.5**2 + 1.5**2 + 6**2 + 5**2) / 4,
            "actor_loss": (100 * surprise[0] + math.exp(-6) * surprise[1]) / 2,  # exp(6) is past the limit
        },
        rel=1e-5,
    )


def test_each_of_iqls_losses_trains_only_its_own_network():
    agent = agent_of(IQL(**SMALL))
    named = {name: weights for name, weights in agent.named_parameters() if weights.requires_grad}
    owners = {"value_loss": {"state_value"}, "critic_loss": {"critics"}, "actor_loss": {"actor", "distribution"}}
    for name, loss in agent.losses(agent.replay.draw_offline(8)).items():
        gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
        reached = (path for path, gradient in zip(named, gradients, strict=True) if gradient is not None)
        assert {path.removeprefix("controller.").split(".")[0] for path in reached} == owners[name]


@pytest.mark.parametrize(("aggregate", "next_value"), [("mean", 3.5), ("min", 2)])
def test_fqls_target_joins_the_critics_as_asked(aggregate, next_value):
    agent = agent_of(FQL(**SMALL, aggregate=aggregate))
    agent.target_critics.forward, agent.controller.critics.forward = critics(2.0, 5.0), critics(0.0, 0.0)
    assert agent.critic_loss(BATCH, torch.zeros(2, 1)).item() == pytest.approx(((1 + next_value / 2) ** 2 + 9) / 2)


@pytest.mark.parametrize(("normalize", "value_term"), [(False, -2.0), (True, -2 / 4)])
def test_fqls_flow_and_actor_losses(normalize, value_term):
    agent, noise = agent_of(FQL(**SMALL, alpha=3, normalize_q_loss=normalize)), torch.tensor([[0.5], [0.0]])
    agent.flow.forward = lambda x: x[:, 3:4] * x[:, 4:]  # position times time
    flow_loss = agent.flow_loss(BATCH.obs, BATCH.action, noise, torch.tensor([[0.5], [0.25]]))
    assert flow_loss.item() == pytest.approx((0.25**2 + (1 - 0.25**2) ** 2) / 2)
    agent.controller.actor.forward = lambda x: torch.tensor([[2.0], [-1 / 3]])  # the critics see the first clipped
    agent.controller.critics.forward = lambda x: torch.stack([4 * x[:, 3:], 8 * x[:, 3:]])
    flowed = 0.5 * math.prod(1 + step / 100 for step in range(10))
    expected = 3 * ((2 - flowed) ** 2 + 1 / 9) / 2 + value_term
    assert agent.actor_loss(BATCH.obs, noise).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [IQL, FQL])
def test_they_keep_the_rules_of_a_graph_and_refuse_what_they_cannot_learn(kind):
    check_agent(kind(**SMALL), "hotloop/Pendulum-v1", steps=8, dataset=random_play(episodes=1))
    with pytest.raises(DatasetError, match="dataset with rewards"):
        trainer("Pendulum-v1", kind())
    with pytest.raises(SpaceError, match="Flatten"):
        trainer(None, kind(), dataset=random_play(partial(Anything, NESTED), 1))
