"""A subclass or a factory changes one thing about an agent."""

import ast
import copy
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import IMAGE, Anything, assert_same, small_dqn, small_fmq, small_mpc, small_ppo, small_sac, snapshot, trainer

import hotloop as hl
from hotloop import agents
from hotloop.errors import CaptureError, FieldError, SettingError
from hotloop.nets import ActionDistribution
from hotloop.settings import declarations
from hotloop.testing import check_agent

PENDULUM = "hotloop/Pendulum-v1"
AGENTS = {
    "dqn": (small_dqn, agents.DQNAgent, "hotloop/CartPole-v1", ("head",)),
    "ppo": (small_ppo, agents.PPOAgent, PENDULUM, ("actor_head", "critic_head")),
    "sac": (small_sac, agents.SACAgent, PENDULUM, ("actor_head", "critic_head")),
    "fmq": (small_fmq, agents.FMQAgent, PENDULUM, ("actor_head", "critic_head")),
    "mpc": (small_mpc, agents.MPCAgent, PENDULUM, ("head",)),
}
every_agent = pytest.mark.parametrize("name", AGENTS)


def subclassed(name, **methods):
    small, agent, env, _ = AGENTS[name]
    own_agent = type("Own", (agent,), methods)
    settings = type("Own", (type(small()),), {"build": lambda self, spec, run: own_agent(self, spec, run)})
    return env, settings(**vars(small()))


def trained(env, settings, steps=64, **options):
    run = trainer(env, settings, num_envs=4, total_steps=128, **options)
    return run, run.train(steps)


@every_agent
def test_a_shaped_reward_is_learned_from_but_not_logged(name):
    run, row = trained(*subclassed(name, shape_reward=lambda self, step: torch.full_like(step.reward, 7)), steps=128)
    state = run.agent.state_dict()
    stored = next(x for key, x in state.items() if key.endswith(("online.rewards", "tree/reward")))
    assert set(stored.tolist()) - {0} == {7} and row.get("episode_return") == row.get("episode_length")


class Sign(hl.optim.Optimizer):
    def rule(self, gradient, mean, square):
        return gradient.sign(), mean, square


@every_agent
def test_another_optimiser_trains_added_networks_too(name):
    def make_optimizer(self, parameters=None):
        return Sign(parameters or self.parameters(), weight_decay=1.0)

    def add_networks(self, spec):
        self.extra = nn.Parameter(torch.ones(()))

    run, _ = trained(*subclassed(name, make_optimizer=make_optimizer, add_networks=add_networks))
    assert 0.5 < run.agent.extra < 1 and any(key.endswith("mean/extra") for key in run.agent.state_dict())


@every_agent
def test_an_optimiser_of_torchs_is_refused_with_the_remedy(name):
    def make_optimizer(self, parameters=None):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    with pytest.raises(SettingError, match=r"not torch\.optim\.sgd\.SGD\. Return hl\.Adam"):
        trainer(*subclassed(name, make_optimizer=make_optimizer))


@every_agent
def test_the_schedule_starts_from_the_rate_of_your_own_optimiser(name):
    def make_optimizer(self, parameters=None):
        return hl.Adam(parameters or self.parameters(), 1e-6)

    assert 0.4e-6 < trained(*subclassed(name, make_optimizer=make_optimizer))[1]["lr"] < 1.01e-6


@pytest.mark.parametrize(
    ("name", "method", "replacement"),
    [
        ("ppo", "shape_reward", lambda self, step: step.reward[:, None]),
        ("sac", "shape_reward", lambda self, step: 1.0),
        ("dqn", "loss", lambda self, predicted, target: (predicted - target).square().mean()),
        ("ppo", "loss", lambda self, batch, prediction: prediction.value.mean()),
        ("sac", "actor_loss", lambda self, features, action, log_prob: log_prob[:, None] - log_prob),
        ("fmq", "critic_loss", lambda self, q, target: (q - target).square().mean()),
    ],
)
def test_a_method_that_gives_the_wrong_shape_is_named(name, method, replacement):
    with pytest.raises(FieldError, match=f"^{method} must give a tensor of the shape"):
        trained(*subclassed(name, **{method: replacement}))


def test_a_network_that_only_the_actors_loss_reads_is_trained_or_named():
    def add_networks(self, spec):
        self.extra = nn.Parameter(torch.ones(()))

    def actor_loss(self, *args):
        return agents.SACAgent.actor_loss(self, *args) + self.extra.square()

    def actor_parameters(self):
        return [*agents.SACAgent.actor_parameters(self), self.extra]

    methods = {"add_networks": add_networks, "actor_loss": actor_loss}
    with pytest.warns(hl.HotloopWarning, match="no gradient to extra.*actor_parameters"):
        trained(*subclassed("sac", **methods))
    assert trained(*subclassed("sac", **methods, actor_parameters=actor_parameters))[0].agent.extra < 1


def test_a_target_follows_a_spectral_norm():
    def head(inputs, outputs):
        return nn.utils.parametrizations.spectral_norm(nn.Linear(inputs, outputs))

    agent, obs = trained("hotloop/CartPole-v1", small_dqn(head=head, lr=0.1))[0].agent, torch.ones(1, 4)
    agent.sync_target()
    assert_same(agent.target(obs), agent.controller.network(obs))


def test_another_action_distribution_is_acted_and_learned_by():
    class AlwaysLeft(ActionDistribution):
        def choose(self, outputs, generator):
            return torch.zeros_like(super().choose(outputs, generator))

    class Own(hl.PPO):
        def make_distribution(self, action_space):
            return AlwaysLeft(action_space)

    run, _ = trained("hotloop/CartPole-v1", Own(**vars(small_ppo())))
    assert not run.agent.rows.action.any() and run.updates


def test_a_loss_that_breaks_a_rule_of_the_graph_is_told_its_line():
    def loss(self, batch, prediction):
        return agents.PPOAgent.loss(self, batch, prediction) / float(batch.advantage.std())

    with pytest.raises(CaptureError, match=r"(?s)reads a tensor on the host.*test_open.py.*float\(batch.advantage"):
        trained(*subclassed("ppo", loss=loss))


def regularized(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, outputs))


def with_heads(name, head=regularized):
    small, _, env, settings = AGENTS[name]
    return env, small(**dict.fromkeys(settings, head))


@every_agent
def test_dropout_and_batch_norm_work_in_learning_only_and_follow_the_seed(name, tmp_path):
    (env, settings), outer = with_heads(name), torch.get_rng_state()
    run, _ = trained(env, settings)
    assert torch.get_rng_state().equal(outer) and not any(module.training for module in run.agent.modules())
    counts = [x for key, x in run.agent.controller.state_dict().items() if "tracked" in key and "offline" not in key]
    assert counts and all(0 < count <= run.updates for count in counts)  # so neither acting nor a target counted
    obs = run.policy.observation_space.sample()
    assert run.policy.value(obs) == run.policy.value(obs)

    run.save(tmp_path)
    torch.manual_seed(1)
    resumed = hl.Trainer.load(tmp_path, algorithm=settings, progress=False)
    run.train(), resumed.train()
    assert_same(resumed.agent.state_dict(), run.agent.state_dict())
    without = with_heads(
        name, lambda *sizes: nn.Sequential(*(x for x in regularized(*sizes) if type(x) is not nn.Dropout))
    )
    weights = (nn.utils.parameters_to_vector(each.agent.parameters()) for each in (run, trained(*without, 128)[0]))
    assert not torch.equal(*weights)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_such_networks_pass_the_checks_and_their_targets_follow_the_statistics(name):
    env, settings = with_heads(name)
    check_agent(settings, env, steps=48)
    state = trained(env, settings)[0].agent.state_dict()
    assert all(x.any() for key, x in state.items() if "target" in key and "running_mean" in key)


def test_a_frozen_backbone_stays_in_eval_mode():
    backbone = regularized(4, 4).requires_grad_(False)
    before = snapshot(backbone)
    run, _ = trained("hotloop/CartPole-v1", small_dqn(encoder=lambda space: backbone))
    assert run.updates
    assert_same(backbone.state_dict(), before)


def test_a_head_of_the_wrong_kind_is_named():
    with pytest.raises(SettingError, match=r"critic_head must map \[rows, 3\] to \[rows, 1\]"):
        trainer(PENDULUM, hl.PPO(critic_head=lambda inputs, outputs: nn.Linear(inputs, 2)))
    with pytest.raises(SettingError, match="head must be a function from"):
        trainer("CartPole-v1", hl.DQN(head=nn.Linear(4, 3)))


def test_ppo_stores_each_image_once():
    state = trainer(lambda: Anything(IMAGE), hl.PPO(), num_envs=2).agent.state_dict()
    assert sum(x.numel() for x in state.values() if x.dim() == 4 and x.dtype == torch.uint8) == 2 * 129 * 40 * 48 * 3


@pytest.mark.parametrize("file", ["ppo_intrinsic_reward", "ppo_auxiliary_loss"])
def test_a_ppo_example_is_25_lines_of_subclass(file):
    tree = ast.parse((Path(__file__).parents[2] / "examples" / f"{file}.py").read_text())
    assert 5 < sum(node.end_lineno - node.lineno + 1 for node in tree.body if isinstance(node, ast.ClassDef)) <= 25


@pytest.mark.parametrize("kind", [*agents.BUILT_IN.values(), hl.Hindsight], ids=lambda kind: kind.__name__)
def test_every_setting_has_a_meaning_and_is_checked_from_its_declaration(kind):
    source = Path(inspect.getfile(kind)).read_text()
    for name in declarations(kind):
        assert re.search(rf'^    {name}: .*\n    """\w', source, re.M), name
        with pytest.raises(SettingError, match=f"^{name} must be"):
            kind(**{name: "nonsense"})
    assert copy.deepcopy(kind()) == dataclasses.replace(kind()) == kind()


@every_agent
def test_a_checkpoint_holds_every_setting_as_it_was_resolved(name):
    small, _, env, _ = AGENTS[name]
    run = trainer(env, type(small())())
    saved = run.policy.to_json()["algorithm"]["settings"]
    assert saved == vars(run.agent.settings)
    means_something = ["huber_delta", "quantiles", "actor_keys", "critic_keys", "soft_temperature", "reward_scale"]
    means_something += ["execute", "dataset_share", "image_size", "augment", "encoder_lr", "backbone", "actor"]
    means_something += ["reward_clip", "epsilon", "target_kl", "adaptive_kl", "value_clip", "minibatches"]
    means_something += ["critic_hidden"]  # the actor's
    means_something += ["normalize_observations"] * (name == "dqn")
    assert all(key in means_something or key.endswith(("head", "encoder")) for key, x in saved.items() if x is None)
