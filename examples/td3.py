"""Your own algorithm in one file: TD3 (Fujimoto, van Hoof and Meger, 2018).

The replay, CUDA graphs, compiling, logs, checkpoints and `torchrun` come with the trainer. In a clone, this makes
each field of `TD3` a flag:

hotloop train examples.td3:TD3 Pendulum-v1 --steps 15000 --exploration-noise 0.1
"""

from dataclasses import dataclass

import torch

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.losses import td_loss, td_target
from hotloop.nets import MLP, EnsembleMLP
from hotloop.optim import frozen_copy, polyak_update, updates_due
from hotloop.runtime import Rng, derive_seed


@dataclass(frozen=True)
class TD3:
    """Twin delayed deep deterministic policy gradient, for vector observations and bounded Box actions."""

    lr: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.01
    """How far the target networks move towards the trained ones at each update of the actor."""
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    capacity: int = 100_000
    learning_starts: int = 100
    updates_per_step: float = 1.0
    actor_interval: int = 2
    """Updates of the critics for each one of the actor."""
    exploration_noise: float = 0.2
    """The deviation of the noise on actions, which run from -1 to 1."""
    target_noise: float = 0.2
    """The same for the action in the critics' target."""
    target_noise_limit: float = 0.5

    def controller(self, spec):
        return TD3Controller(self, spec)

    def build(self, spec, run):
        return TD3Agent(self, spec, run)


class TD3Controller(Controller):
    """All that a saved policy holds. Actions run from -1 to 1 here; the trainer rescales them."""

    def __init__(self, settings, spec):
        super().__init__()
        (features,), (actions,) = spec.observation_space.shape, spec.action_space.shape
        self.exploration_noise = settings.exploration_noise
        self.actor = MLP(features, settings.hidden, actions)
        self.critics = EnsembleMLP(2, features + actions, settings.hidden, 1)

    def act(self, obs, carry, first, generator, explore, legal=None):
        action = self.greedy(obs)
        if explore:
            action = (action + self.exploration_noise * noise_like(action, generator)).clamp(-1, 1)
        return Decision(action)

    def value(self, obs, carry, first, legal=None):
        return self.q_values(obs, self.greedy(obs)).amin(0)

    def greedy(self, obs):
        return self.actor(obs).tanh()

    def q_values(self, obs, action):
        return self.critics(torch.cat([obs, action], 1)).squeeze(2)


def noise_like(action, generator):
    return torch.randn(action.shape, device=action.device, generator=generator)


class TD3Agent(Agent):
    off_policy = True

    def __init__(self, settings, spec, run):
        super().__init__()
        self.settings = settings
        self.controller = settings.controller(spec).to(run.device)
        self.target = frozen_copy(self.controller)
        self.critic_optimizer = hl.Adam(self.controller.critics.parameters(), settings.lr)
        self.actor_optimizer = hl.Adam(self.controller.actor.parameters(), settings.lr)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
        self.replay = hl.TransitionReplay(
            settings.capacity,
            spec.observation_space,
            spec.action_space,
            num_envs=run.num_envs,
            gamma=settings.gamma,
            prioritized=False,
            device=run.device,
            seed=derive_seed(run.seed, "replay"),
        )

    def observe(self, step):
        self.replay.observe(step)

    def interrupt(self):
        self.replay.interrupt()

    def due(self, clock):
        """A graph cannot branch, so the delayed update of the actor is a method of its own."""
        for number in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            yield self.update_all if number % self.settings.actor_interval == 0 else self.update_critics

    def update_critics(self):
        return self.train_critics(self.replay.draw(self.settings.batch_size))

    def update_all(self):
        batch = self.replay.draw(self.settings.batch_size)
        metrics = self.train_critics(batch)
        actor_loss = -self.controller.q_values(batch.obs, self.controller.greedy(batch.obs))[0].mean()
        self.actor_optimizer.minimize(actor_loss)
        polyak_update(self.target, self.controller, self.settings.tau)
        return metrics | {"actor_loss": actor_loss}

    def train_critics(self, batch):
        s = self.settings
        noise = s.target_noise * noise_like(batch.action, self.rng.generator)
        next_action = self.target.greedy(batch.next_obs) + noise.clamp(-s.target_noise_limit, s.target_noise_limit)
        next_value = self.target.q_values(batch.next_obs, next_action.clamp(-1, 1)).amin(0)
        target = td_target(batch.reward, batch.discount, next_value)
        critic_loss = td_loss(self.controller.q_values(batch.obs, batch.action), target).mean()
        self.critic_optimizer.minimize(critic_loss)
        return {"critic_loss": critic_loss}


if __name__ == "__main__":
    with hl.Trainer("Pendulum-v1", TD3(), run_dir="runs/td3", checkpoint_every=5_000) as trainer:
        trainer.train(15_000)
        print(trainer.evaluate(episodes=20))
