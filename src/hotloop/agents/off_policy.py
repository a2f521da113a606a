"""What the off-policy agents share: their replay, defaults that follow the number of environments, and SAC's base.

A GPU takes about as long for an update of thousands of rows as for one of a hundred, and about as long for a step
of thousands of environments as for one. So more environments get larger updates, not more of them.
"""

import math
from typing import Any

from torch import Tensor, nn

from hotloop.agents.advice import ways_with_a_dataset
from hotloop.agents.common import checked_optimizer
from hotloop.contract import Agent, Run, Spec
from hotloop.errors import DatasetError, SettingError, warn
from hotloop.optim import Adam, Optimizer, frozen_copy
from hotloop.optim.adam import Parameters
from hotloop.replay.hindsight import Hindsight
from hotloop.replay.transitions import TransitionReplay
from hotloop.settings import FEW_ENVS
from hotloop.system.seeds import Rng, derive_seed

_LARGEST_BATCH_GROWTH = 32
_WARM_UP_STEPS, _REPLAYED_STEPS = 10, 100  # of each environment, at the least


def growth(num_envs: int) -> float:
    """How many times the few environments that the plain defaults are for, and at least 1."""
    return max(1.0, num_envs / FEW_ENVS)


def power_of_two_below(number: float) -> int:
    return 2 ** math.floor(math.log2(number))


def off_policy_defaults(
    num_envs: int, *, batch_size: int, updates_per_step: float, learning_starts: int, capacity: int
) -> dict[str, Any]:
    """From the values for a few environments. A `learning_starts` of 0, as with a dataset, stays 0."""
    times = growth(num_envs)
    return {
        "batch_size": batch_size * min(power_of_two_below(math.sqrt(times)), _LARGEST_BATCH_GROWTH),
        "updates_per_step": updates_per_step / times,
        "learning_starts": int(max(learning_starts, _WARM_UP_STEPS * num_envs)) if learning_starts else 0,
        "capacity": int(max(capacity, _REPLAYED_STEPS * num_envs)),
    }


def transition_replay(settings: Any, spec: Spec, run: Run) -> TransitionReplay:
    """For settings that have every one of their defaults filled in."""
    name = type(settings).__name__
    if not spec.has_rewards:
        raise DatasetError(f"{name} learns from rewards, and this dataset has none. {ways_with_a_dataset(spec)}")
    if not run.num_envs and not settings.abilities(spec.has_rewards).pretrains:
        raise SettingError(
            f"{name} learns from a dataset only beside its own steps. Give it an environment too. "
            + ways_with_a_dataset(spec)
        )
    return TransitionReplay(
        settings.capacity if run.num_envs else 1,  # a run that is given an environment later gets its room then
        spec.observation_space,
        spec.action_space,
        num_envs=run.num_envs or 1,
        n_step=settings.n_step,
        gamma=settings.gamma,
        frame_stack=settings.frame_stack,
        prioritized=settings.prioritized,
        masked=spec.masked,
        alpha=settings.alpha,
        beta_start=settings.beta_start,
        dataset=run.dataset,
        dataset_share=settings.dataset_share,
        hindsight=Hindsight() if settings.hindsight is True else settings.hindsight or None,
        goals=run.goals,
        device=run.device,
        seed=derive_seed(run.seed, "replay"),
    )


class SoftActorCritic(Agent):
    """What SAC and FlashSAC have in common: a temperature, target critics, two optimisers and a replay."""

    controller: Any
    settings: Any
    log_temperature: nn.Parameter
    off_policy = True

    def _prepare_to_learn(self, spec: Spec, run: Run) -> None:
        """Called once the controller and the temperature exist."""
        self.add_networks(spec)
        self.to(run.device)
        controller = self.controller
        self.target_encoder, self.target_critics = frozen_copy(controller.encoder), frozen_copy(controller.critics)
        of_actor = set(self.actor_parameters())
        self.actor_optimizer = checked_optimizer(
            self.make_optimizer((name, p) for name, p in self.named_parameters() if p in of_actor)
        )
        self.critic_optimizer = checked_optimizer(
            self.make_optimizer((name, p) for name, p in self.named_parameters() if p not in of_actor)
        )
        self.replay = transition_replay(self.settings, spec, run)
        self.rng = Rng(derive_seed(run.seed, "noise"), run.device)

    def actor_parameters(self) -> list[Tensor]:
        """The parameters that the actor's loss trains. The critics' loss trains all the others."""
        return [self.log_temperature, *self.controller.actor.parameters(), *self.controller.distribution.parameters()]

    def make_optimizer(self, parameters: Parameters) -> Optimizer:
        """Make an optimiser. It is called twice: for the actor with the temperature, and for everything else.

        Args:
            parameters: The `(name, parameter)` pairs that it is to train.
        """
        return Adam(parameters, self.settings.lr)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        self.replay.check_goal_rewards()
        self._warn_of_untrained_networks()
        return {"temperature": math.exp(self.log_temperature.item()), "lr": float(self.critic_optimizer.lr)}

    def _warn_of_untrained_networks(self) -> None:
        """An added network goes to the critics' optimiser, though it may be only the actor's loss that reads it."""
        optimizer = self.critic_optimizer
        added = set(optimizer.trained) - set(self.controller.parameters())
        if added and isinstance(optimizer, Adam) and optimizer.steps > 0:
            idle = added.intersection(optimizer.without_gradient())
            if names := [name for name, parameter in self.named_parameters() if parameter in idle]:
                warn(
                    f"The critics' loss gives no gradient to {', '.join(names)}. If the actor's loss should train "
                    "that, add it to what the agent's actor_parameters() gives."
                )
