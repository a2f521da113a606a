"""Implicit Q-learning in one file (Kostrikov, Nair and Levine, 2022), for vector observations and Box actions.

python examples/iql.py --dataset demos.hdf5 --env Pendulum-v1 --seed 0 --updates 10000 --steps 5000

In a clone, the command line takes it too, with seeds, resuming and sweeps:

hotloop train examples.iql:IQL Pendulum-v1 --dataset demos.hdf5 --pretrain-updates 10000 --steps 5000
"""

from dataclasses import dataclass

import torch
import tyro
from gymnasium.spaces import Box

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.losses import expectile_loss, td_loss, td_target
from hotloop.nets import MLP, ActionDistribution, EnsembleMLP
from hotloop.optim import frozen_copy, polyak_update, updates_due
from hotloop.runtime import derive_seed


@dataclass(frozen=True)
class IQL:
    expectile: float = 0.7
    """Of the actions' values, which the state value follows. Nearer to 1 is nearer to the best action's."""
    inverse_temperature: float = 3.0
    """How strongly the actor prefers actions with an advantage. 0 is behaviour cloning."""
    largest_weight: float = 100.0
    reward_scale: float = 1.0
    lr: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.01
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    capacity: int = 100_000
    dataset_share: float = 0.5
    """Of each batch, once the agent takes steps of its own."""

    def controller(self, spec):
        if not all(isinstance(x, Box) and len(x.shape) == 1 for x in (spec.observation_space, spec.action_space)):
            raise hl.errors.SpaceError("IQL needs one vector of observations, and Box actions. Flatten them.")
        if not spec.action_space.is_bounded():
            raise hl.errors.SpaceError("IQL acts within bounds. Give the action space finite ones.")
        return IQLController(self, spec)

    def build(self, spec, run):
        if run.dataset is None or not spec.has_rewards:
            raise hl.errors.DatasetError("IQL learns from a dataset with rewards. Give the trainer one.")
        return IQLAgent(self, spec, run)


class IQLController(Controller):
    """A Gaussian policy, whose deviation does not depend on the observation."""

    def __init__(self, settings, spec):
        super().__init__()
        (features,), self.reward_scale = spec.observation_space.shape, settings.reward_scale
        self.distribution = ActionDistribution(spec.action_space)
        self.actor = MLP(features, settings.hidden, self.distribution.size)
        self.state_value = MLP(features, settings.hidden, 1, layer_norm=True)
        self.register_buffer("obs_mean", torch.zeros(features))
        self.register_buffer("obs_std", torch.ones(features))

    def standardize(self, obs):
        return (obs - self.obs_mean) / self.obs_std

    def act(self, obs, carry, first, generator, explore, legal=None):
        mean = self.mean(self.standardize(obs))
        return Decision(self.distribution.choose(mean, generator if explore else None).clamp(-1, 1))

    def value(self, obs, carry, first, legal=None):
        return self.state_value(self.standardize(obs)).squeeze(1) / self.reward_scale

    def mean(self, obs):
        return self.actor(obs).tanh()


def q_values(critics, batch):
    """[critics, rows], of the batch's own actions. IQL never asks for the value of any other."""
    return critics(torch.cat([batch.obs, batch.action], 1)).squeeze(2)


class IQLAgent(Agent):
    off_policy = True

    def __init__(self, settings, spec, run):
        super().__init__()
        self.settings, self.controller = settings, settings.controller(spec)
        (features,), (actions,) = spec.observation_space.shape, spec.action_space.shape
        self.critics = EnsembleMLP(2, features + actions, settings.hidden, 1, layer_norm=True)
        self.to(run.device)
        moments = torch.stack(torch.std_mean(run.dataset.obs, 0)).to(run.device)
        std, mean = run.ranks.all_reduce(moments) / run.ranks.count  # each rank holds a part of the dataset
        self.controller.obs_mean.copy_(mean)
        self.controller.obs_std.copy_(std + 1e-3)
        self.optimizer = hl.Adam(self.parameters(), settings.lr)
        self.target_critics = frozen_copy(self.critics)
        self.replay = hl.TransitionReplay(
            settings.capacity,
            spec.observation_space,
            spec.action_space,
            num_envs=run.num_envs or 1,
            gamma=settings.gamma,
            prioritized=False,
            dataset=run.dataset,
            dataset_share=settings.dataset_share,
            device=run.device,
            seed=derive_seed(run.seed, "replay"),
        )

    def observe(self, step):
        self.replay.observe(step)

    def interrupt(self):
        self.replay.interrupt()

    def due_offline(self, clock):
        yield self.update_offline

    def due(self, clock):
        return [self.update for _ in updates_due(clock, learning_starts=0, updates_per_step=1)]

    def update_offline(self):
        return self.learn(self.replay.draw_offline(self.settings.batch_size))

    def update(self):
        return self.learn(self.replay.draw(self.settings.batch_size))

    def learn(self, batch):
        standardize = self.controller.standardize
        batch = batch._replace(obs=standardize(batch.obs), next_obs=standardize(batch.next_obs))
        losses = self.losses(batch)
        self.optimizer.minimize(sum(losses.values()))  # each reaches only its own network
        polyak_update(self.target_critics, self.critics, self.settings.tau)
        return losses

    def losses(self, batch):
        """Equations 5, 6 and 7 of the paper."""
        s, controller = self.settings, self.controller
        value = controller.state_value(batch.obs).squeeze(1)
        with torch.no_grad():
            q = q_values(self.target_critics, batch).amin(0)
            next_value = controller.state_value(batch.next_obs).squeeze(1)
            target = td_target(s.reward_scale * batch.reward, batch.discount, next_value)
            weight = (s.inverse_temperature * (q - value)).exp().clamp(max=s.largest_weight)
        log_prob, _ = controller.distribution.score(controller.mean(batch.obs), batch.action)
        return {
            "value_loss": expectile_loss(value, q, s.expectile).mean(),
            "critic_loss": td_loss(q_values(self.critics, batch), target).mean(),
            "actor_loss": -(weight * log_prob).mean(),
        }


def main(
    settings: IQL,
    dataset: str | None = None,
    env: str = "Pendulum-v1",
    seed: int = 0,
    updates: int = 10_000,
    steps: int = 0,
    episodes: int = 20,
    run_dir: str | None = None,
):
    """Pretrain for --updates, then practise for --steps. Without --dataset, it records random play and learns that."""
    if dataset is None:
        (space := hl.envs.make_env(env).action_space).seed(seed)
        data = hl.record(lambda obs: space.sample(), env, episodes=episodes)
    else:
        data = hl.load_dataset(dataset, env)
    with hl.Trainer(env, settings, dataset=data, seed=seed, run_dir=run_dir) as trainer:
        trainer.pretrain(updates)
        print("offline:", trainer.evaluate(episodes))
        if steps:
            trainer.train(steps)
            print("online:", trainer.evaluate(episodes))
        if run_dir:
            trainer.save(f"{run_dir}/checkpoint")


if __name__ == "__main__":
    tyro.cli(main, config=[tyro.conf.OmitArgPrefixes])
