"""A probabilistic ensemble that learns what a step does: the next state, the reward and whether it ends."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.errors import PlanningError
from hotloop.module import Module
from hotloop.nets.mlp import CustomEnsemble, EnsembleMLP, HeadFactory
from hotloop.nets.normalizers import FeatureMoments
from hotloop.settings import require_count, require_widths

# A predicted deviation is a sigmoid between these, in standardised units: a soft bound on the log-variance.
LEAST_DEVIATION, MOST_DEVIATION = 0.01, 2.0


class Fit(NamedTuple):
    """How well each row is predicted."""

    loss: Tensor  # the negative log-likelihood, without its constant
    error: Tensor  # the mean squared error of the standardised change and reward; always guessing the mean gives 1


class WorldModel(Module):
    """An ensemble that learns the next state, the reward, and whether the episode goes on.

    Each member predicts a Gaussian over the standardised change of state and the reward, and a probability of
    continuing. The members share the rows of a batch out in equal consecutive blocks. So a planner's rollout keeps its
    member, and in a batch of independent draws each member learns from its own.

    Args:
        state_size: The length of a state vector.
        action_size: The length of an action vector. For discrete actions, that is the length of their one-hot form.
        hidden: The layer widths of each member's MLP.
        members: The number of networks in the ensemble.
        head: A function from the numbers of inputs and outputs to a module, which makes each member's network. None
            gives the MLP.
    """

    def __init__(
        self,
        state_size: int,
        action_size: int,
        hidden: Sequence[int] = (64, 64),
        members: int = 5,
        *,
        head: HeadFactory | None = None,
    ) -> None:
        super().__init__()
        require_count(1, state_size=state_size, action_size=action_size, members=members)
        require_widths(hidden=hidden)
        self.state_size, self.action_size, self.members = state_size, action_size, members
        self.states = FeatureMoments((state_size,), clip=None)
        # Predictions are multiplied by the scale, so a tiny `still_scale` keeps a constant coordinate constant.
        self.outcomes = FeatureMoments((state_size + 1,), eps=1e-12, clip=None, still_scale=1e-6)
        outputs = 2 * (state_size + 1) + 1  # the outcome's means, the logits of its deviations, and that of going on
        self.network = (
            EnsembleMLP(members, state_size + action_size, hidden, outputs)
            if head is None
            else CustomEnsemble(head, members, state_size + action_size, outputs, "head")
        )

    @torch.no_grad()
    def forward(
        self, state: Tensor, action: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predict one step, without gradients, in the form that a planner's model has.

        Args:
            state: The states, `[rows, state_size]`.
            action: The actions, `[rows, action_size]`.
            generator: The source of the next state's noise. With None, the next state is the predicted mean.

        Returns:
            The next state `[rows, state_size]`, the mean reward `[rows]` and the probability of continuing `[rows]`.
        """
        size = self.state_size
        outcome, logits = self._outputs(state, action).split_with_sizes([size + 1, size + 2], 1)
        spread, _, continuing = logits.sigmoid().split_with_sizes([size, 1, 1], 1)
        if generator is not None:
            noise = torch.empty_like(state).normal_(0, MOST_DEVIATION, generator=generator)
            outcome[:, :size].addcmul_(spread, noise)
        outcome = self.outcomes.restore(outcome)
        return state + outcome[:, :size], outcome[:, size], continuing[:, 0]

    @torch.no_grad()
    def standardize(
        self, state: Tensor, reward: Tensor, next_state: Tensor, terminated: Tensor, used: Tensor | None = None
    ) -> None:
        """Add transitions to the running statistics that standardise the inputs and outputs. Call it before `fit`.

        Args:
            state: The states, `[rows, state_size]`.
            reward: The rewards, `[rows]`.
            next_state: The states that followed, `[rows, state_size]`.
            terminated: Whether the task ended, bool `[rows]`. A time limit is not a termination.
            used: Which rows to count, bool `[rows]`. None counts all.
        """
        used = torch.ones_like(terminated) if used is None else used
        self.states.update(state, used)
        self.outcomes.update(_outcome(state, reward, next_state, terminated), used)

    def fit(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, terminated: Tensor) -> Fit:
        """Compare the predictions with real transitions. It changes no weight: minimise the loss yourself.

        Args:
            state: The states, `[rows, state_size]`.
            action: The actions, `[rows, action_size]`.
            reward: The rewards, `[rows]`.
            next_state: The states that followed, `[rows, state_size]`.
            terminated: Whether the task ended, bool `[rows]`. A time limit is not a termination.

        Returns:
            A named tuple of two tensors `[rows]`. `loss` is the negative log-likelihood. `error` is the mean squared
            error of the standardised change of state and reward, and has no gradient.
        """
        size = self.state_size + 1
        mean, logits, continuing = self._outputs(state, action).split_with_sizes([size, size, 1], 1)
        deviation = LEAST_DEVIATION + MOST_DEVIATION * logits.sigmoid()
        errors = (mean - self.outcomes(_outcome(state, reward, next_state, terminated))).square()
        # Nothing follows a termination, so only its reward is there to be learned.
        is_known = ~terminated[:, None] | (torch.arange(size, device=state.device) == self.state_size)
        nll = errors / (2 * deviation.square()) + deviation.log()
        # Beta-NLL with beta = 0.5 (Seitzer et al., 2022): the gradient is scaled by the standard deviation, or the
        # model would explain away whatever is hard at first as noise. The value stays that of the plain likelihood.
        nll = torch.where(is_known, nll.detach().lerp(nll, deviation.detach()), 0).sum(1)
        ending = functional.softplus(torch.where(terminated, continuing[:, 0], -continuing[:, 0]))
        return Fit(nll + ending, torch.where(is_known, errors.detach(), 0).sum(1) / is_known.sum(1))

    def _outputs(self, state: Tensor, action: Tensor) -> Tensor:
        rows = state.shape[0]
        if (state.shape, action.shape) != ((rows, self.state_size), (rows, self.action_size)):
            raise PlanningError(
                f"This model takes states [rows, {self.state_size}] and actions [rows, {self.action_size}], "
                f"not {tuple(state.shape)} and {tuple(action.shape)}."
            )
        inputs = torch.cat([self.states(state), action], 1)
        if spare := -rows % self.members:
            inputs = functional.pad(inputs, (0, 0, 0, spare))
        outputs = self.network(inputs.view(self.members, -1, inputs.shape[1])).flatten(0, 1)
        return outputs[:rows] if spare else outputs


def _outcome(state: Tensor, reward: Tensor, next_state: Tensor, terminated: Tensor) -> Tensor:
    change = torch.where(terminated[:, None], 0, next_state - state)  # a terminal observation may hold anything
    return torch.cat([change, reward[:, None]], 1)
