"""Your own algorithm in one file: Soft Actor-Critic (Haarnoja et al., 2018).

Prioritized replay, CUDA graphs, compiling, logs, checkpoints and `torchrun` come with the trainer.
"""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import hotloop as hl
from hotloop.contract import Agent, Controller, Decision
from hotloop.nets import MLP, EnsembleMLP
from hotloop.runtime import Rng, derive_seed, follow, frozen_copy, updates_due


@dataclass(frozen=True)
class SAC:
    lr: float = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    hidden: tuple[int, ...] = (128, 128)
    batch_size: int = 128
    capacity: int = 100_000
    learning_starts: int = 100
    updates_per_step: float = 1.0
    prioritized: bool = True

    def controller(self, spec):
        return SACController(self, spec)

    def build(self, spec, run):
        return SACAgent(self, spec, run)


class SACController(Controller):
    """All that a saved policy holds. Actions run from -1 to 1 here; the trainer rescales them."""

    def __init__(self, settings, spec):
        super().__init__()
        (features,), (actions,) = spec.observation_space.shape, spec.action_space.shape
        self.actor = MLP(features, settings.hidden, 2 * actions)
        self.critics = EnsembleMLP(2, features + actions, settings.hidden, 1)

    def act(self, obs, carry, first, generator, explore, legal=None):
        return Decision(self.unsquashed(obs, generator if explore else None)[0].tanh())

    def value(self, obs, carry, first, legal=None):
        return q_values(self.critics, obs, self.unsquashed(obs, None)[0].tanh()).amin(0)

    def unsquashed(self, obs, generator):
        """A draw from the Gaussian, or without a generator its mean, with the noise and log-deviation behind it."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.randn(mean.shape, device=mean.device, generator=generator) if generator else mean * 0
        return mean.addcmul(noise, log_std.exp()), noise, log_std

    def sample(self, obs, generator):
        """Actions, and their log-probabilities."""
        x, noise, log_std = self.unsquashed(obs, generator)
        log_slope = 2 * (math.log(2) - x - functional.softplus(-2 * x))  # of tanh
        return x.tanh(), -(noise.square() / 2 + math.log(math.tau) / 2 + log_std + log_slope).sum(1)


def q_values(critics, obs, action):
    return critics(torch.cat([obs, action], 1)).squeeze(2)


class SACAgent(Agent):
    off_policy = True

    def __init__(self, settings, spec, run):
        super().__init__()
        self.settings, self.target_entropy = settings, -spec.action_space.shape[0]
        self.controller = settings.controller(spec).to(run.device)
        self.target = frozen_copy(self.controller.critics)
        self.log_alpha = nn.Parameter(torch.zeros((), device=run.device))
        self.critic_optimizer = hl.Adam(self.controller.critics.parameters(), settings.lr)
        self.actor_optimizer = hl.Adam([*self.controller.actor.parameters(), self.log_alpha], settings.lr)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)
        self.replay = hl.TransitionReplay(
            settings.capacity,
            spec.observation_space,
            spec.action_space,
            num_envs=run.num_envs,
            gamma=settings.gamma,
            prioritized=settings.prioritized,
            device=run.device,
            seed=derive_seed(run.seed, "replay"),
        )

    def observe(self, step):
        self.replay.store(
            step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated, step.valid
        )

    def interrupt(self):
        self.replay.interrupt()

    def due(self, clock):
        for _ in updates_due(clock, self.settings.learning_starts, self.settings.updates_per_step):
            yield self.update

    def update(self):
        controller, generator = self.controller, self.rng.generator
        batch, alpha = self.replay.draw(self.settings.batch_size), self.log_alpha.detach().exp()

        with torch.no_grad():
            next_action, next_log_prob = controller.sample(batch.next_obs, generator)
            next_value = q_values(self.target, batch.next_obs, next_action).amin(0) - alpha * next_log_prob
        errors = q_values(controller.critics, batch.obs, batch.action) - (batch.reward + batch.discount * next_value)
        critic_loss = (batch.weights * errors.square()).mean()
        self.critic_optimizer.minimize(critic_loss)

        action, log_prob = controller.sample(batch.obs, generator)
        actor_loss = (alpha * log_prob - q_values(controller.critics, batch.obs, action).amin(0)).mean()
        entropy = -log_prob.detach().mean()
        self.actor_optimizer.minimize(actor_loss + self.log_alpha * (entropy - self.target_entropy))

        self.replay.write_back(batch.indices, errors.detach().abs().mean(0))
        self.replay.step()
        follow(self.target, controller.critics, self.settings.tau)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy, "alpha": alpha}


if __name__ == "__main__":
    with hl.Trainer("Pendulum-v1", SAC(), run_dir="runs/sac", checkpoint_every=5_000) as trainer:
        trainer.train(15_000)
        print(trainer.evaluate(episodes=20))
