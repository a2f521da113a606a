"""Flow Q-learning in one file (Park, Li and Levine, 2025), for vector observations and Box actions.

python examples/fql.py --dataset demos.hdf5 --env Pendulum-v1 --seed 0 --updates 10000 --steps 5000

In a clone, the command line takes it too, with seeds, resuming and sweeps:

hotloop train examples.fql:FQL Pendulum-v1 --dataset demos.hdf5 --pretrain-updates 10000 --steps 5000
"""

from dataclasses import dataclass
from typing import Literal

import torch
import tyro
from gymnasium.spaces import Box
from torch.nn.functional import gelu, mse_loss

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.losses import td_loss, td_target
from hotloop.nets import MLP, EnsembleMLP
from hotloop.optim import frozen_copy, polyak_update, updates_due
from hotloop.runtime import Rng, derive_seed


@dataclass(frozen=True)
class FQL:
    alpha: float = 1.0
    """How closely the policy keeps to the flow that imitates the dataset. Tune it for each task."""
    normalize_q_loss: bool = True
    """Divide the actor's value by its mean size, which frees alpha from the rewards' scale."""
    aggregate: Literal["mean", "min"] = "mean"
    """How the target joins the two critics."""
    flow_steps: int = 10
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
            raise hl.errors.SpaceError("FQL needs one vector of observations, and Box actions. Flatten them.")
        if not spec.action_space.is_bounded():
            raise hl.errors.SpaceError("FQL acts within bounds. Give the action space finite ones.")
        return FQLController(self, spec)

    def build(self, spec, run):
        if run.dataset is None or not spec.has_rewards:
            raise hl.errors.DatasetError("FQL learns from a dataset with rewards. Give the trainer one.")
        return FQLAgent(self, spec, run)


class FQLController(Controller):
    """The one-step policy, from an observation and noise to an action. It draws noise in evaluation too."""

    def __init__(self, settings, spec):
        super().__init__()
        (features,), (self.actions,) = spec.observation_space.shape, spec.action_space.shape
        self.reward_scale, inputs = settings.reward_scale, features + self.actions
        self.actor = MLP(inputs, settings.hidden, self.actions, activation=gelu)
        self.critics = EnsembleMLP(2, inputs, settings.hidden, 1, activation=gelu, layer_norm=True)
        self.register_buffer("obs_mean", torch.zeros(features))
        self.register_buffer("obs_std", torch.ones(features))

    def standardize(self, obs):
        return (obs - self.obs_mean) / self.obs_std

    def act(self, obs, carry, first, generator, explore, legal=None):
        return Decision(self.one_step(self.standardize(obs), self.noise(obs, generator)).clamp(-1, 1))

    def value(self, obs, carry, first, legal=None):
        obs = self.standardize(obs)
        action = self.one_step(obs, obs.new_zeros(len(obs), self.actions)).clamp(-1, 1)
        return q_values(self.critics, obs, action).mean(0) / self.reward_scale

    def noise(self, obs, generator):
        return torch.randn(len(obs), self.actions, device=obs.device, generator=generator)

    def one_step(self, obs, noise):
        return self.actor(torch.cat([obs, noise], 1))


def q_values(critics, obs, action):
    """[critics, rows]."""
    return critics(torch.cat([obs, action], 1)).squeeze(2)


class FQLAgent(Agent):
    off_policy = True

    def __init__(self, settings, spec, run):
        super().__init__()
        self.settings, self.controller = settings, settings.controller(spec)
        (features,), (actions,) = spec.observation_space.shape, spec.action_space.shape
        self.flow = MLP(features + actions + 1, settings.hidden, actions, activation=gelu)
        self.to(run.device)
        moments = torch.stack(torch.std_mean(run.dataset.obs, 0)).to(run.device)
        std, mean = run.ranks.all_reduce(moments) / run.ranks.count  # each rank holds a part of the dataset
        self.controller.obs_mean.copy_(mean)
        self.controller.obs_std.copy_(std + 1e-3)
        self.target_critics = frozen_copy(self.controller.critics)
        self.critic_optimizer = hl.Adam(self.controller.critics.parameters(), settings.lr)
        self.actor_optimizer = hl.Adam([*self.controller.actor.parameters(), *self.flow.parameters()], settings.lr)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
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
        obs, generator = batch.obs, self.rng.generator
        next_noise, flow_noise, noise = (self.controller.noise(obs, generator) for _ in range(3))
        critic_loss = self.critic_loss(batch, next_noise)
        self.critic_optimizer.minimize(critic_loss)
        time = torch.rand(len(obs), 1, device=obs.device, generator=generator)
        flow_loss, actor_loss = self.flow_loss(obs, batch.action, flow_noise, time), self.actor_loss(obs, noise)
        self.actor_optimizer.minimize(flow_loss + actor_loss)
        polyak_update(self.target_critics, self.controller.critics, self.settings.tau)
        return {"critic_loss": critic_loss, "flow_loss": flow_loss, "actor_loss": actor_loss}

    def critic_loss(self, batch, next_noise):
        s, controller = self.settings, self.controller
        with torch.no_grad():
            next_action = controller.one_step(batch.next_obs, next_noise).clamp(-1, 1)
            next_q = q_values(self.target_critics, batch.next_obs, next_action)
            next_value = next_q.amin(0) if s.aggregate == "min" else next_q.mean(0)
            target = td_target(s.reward_scale * batch.reward, batch.discount, next_value)
        return td_loss(q_values(controller.critics, batch.obs, batch.action), target).mean()

    def flow_loss(self, obs, action, noise, time):
        """Flow matching, along the straight line from the noise to the dataset's action."""
        return mse_loss(self.flow(torch.cat([obs, noise.lerp(action, time), time], 1)), action - noise)

    def actor_loss(self, obs, noise):
        """The one-step policy seeks value, but stays near where the flow takes the same noise."""
        action = self.controller.one_step(obs, noise)
        q = q_values(self.controller.critics, obs, action.clamp(-1, 1)).mean(0)
        size = q.detach().abs().mean().clamp(min=1e-8) if self.settings.normalize_q_loss else 1
        return self.settings.alpha * mse_loss(action, self.follow_flow(obs, noise)) - q.mean() / size

    @torch.no_grad()
    def follow_flow(self, obs, x):
        steps = self.settings.flow_steps
        for step in range(steps):
            x = x + self.flow(torch.cat([obs, x, x.new_full((len(x), 1), step / steps)], 1)) / steps
        return x.clamp(-1, 1)


def main(
    settings: FQL,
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
