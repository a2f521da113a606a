"""Recording a policy's episodes as a dataset."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from hotloop.data import OfflineDataset
from hotloop.data.checks import as_arrays, blaming
from hotloop.data.fit import clipped, conformed
from hotloop.data.request import Contents
from hotloop.data.slots import Episode, slots_from_episodes
from hotloop.data.target import Target
from hotloop.envs import EnvLike, TensorEnv
from hotloop.envs.setups import EnvKwargs, Setup, Wrappers
from hotloop.envs.sharing import borrowed
from hotloop.envs.variants import with_setup
from hotloop.errors import EnvError, SettingError, warn
from hotloop.policies.evaluation import MAX_EPISODE_STEPS
from hotloop.policies.policy import Policy
from hotloop.settings import require_count
from hotloop.spaces.structure import space_tree
from hotloop.trees import Tree, tree_map

_NAME = "The recording"


def record(
    policy: Policy | Callable[[Any], Any],
    env: EnvLike,
    episodes: int,
    *,
    seed: int = 0,
    max_steps: int = MAX_EPISODE_STEPS,
    env_kwargs: EnvKwargs | None = None,
    wrappers: Wrappers | None = None,
) -> OfflineDataset:
    """Play whole episodes, and keep every step as a dataset.

    Args:
        policy: A `Policy`, or any function from one observation to one action. A function's actions are clipped to
            their bounds.
        env: A Gymnasium id, a function that makes an environment, or an environment that is built already. For a
            `Policy`, the first two get the arguments and the wrappers that it was trained with.
        episodes: How many episodes to play.
        seed: Episode `i` is reset with `seed + i`.
        max_steps: An episode that lasts longer is cut there, with a warning.
        env_kwargs: Keyword arguments for the environment. For a `Policy`, they change training's, and `{}` drops those.
        wrappers: What to wrap the environment in, from the inside out. For a `Policy`, None keeps training's.

    Returns:
        The episodes, in memory and in the environment's units. Its `save` writes them to disk.
    """
    require_count(1, episodes=episodes, max_steps=max_steps)
    require_count(0, seed=seed)
    if not isinstance(policy, Policy) and not callable(policy):
        raise SettingError(f"policy must be a Policy or a function of the observation, not a {type(policy).__name__}.")
    if isinstance(policy, Policy):
        env, device = policy.task.recipe(env, env_kwargs, wrappers), policy.device
    else:
        env, device = with_setup(env, Setup.of(env_kwargs, wrappers)), None
    with borrowed(env, None, device) as batch:
        if isinstance(policy, Policy):
            policy.task.require_same_spaces(batch.observation_space, batch.action_space)
            policy = policy.with_options()
        spec, played = Target.of(batch).spec_json, list[Episode]()
        with blaming(_NAME):
            while len(played) < episodes:
                played += _play(policy, batch, int(seed), len(played), max_steps)
            slots = slots_from_episodes(played[:episodes])
    return OfflineDataset(Contents("recording", slots, batch.observation_space, batch.action_space, spec), _NAME)


def _play(
    policy: Policy | Callable[[Any], Any], env: TensorEnv, seed: int, first: int, max_steps: int
) -> list[Episode]:
    """The first episode of each environment."""
    obs, legal = env.reset(seed + first)
    if isinstance(policy, Policy):
        policy.reset()
    seen, steps = [_copied(obs)], list[Tree]()
    lengths, playing = np.zeros(env.num_envs, int), np.ones(env.num_envs, bool)
    while playing.any() and len(steps) < max_steps:
        action = policy.decide(obs, legal) if isinstance(policy, Policy) else _ask(policy, env, _copied(obs))
        outcome = env.step(action)
        if env.agents_per_copy > 1 and (playing & ~outcome.valid.cpu().numpy()).any():
            raise EnvError("An agent joins after the reset, which hl.record cannot follow. Record such games yourself.")
        obs, legal = outcome.obs, outcome.legal
        seen.append(_copied(outcome.next_obs))
        steps.append(_copied((action, outcome.reward, outcome.terminated)))
        lengths += playing
        playing &= ~(outcome.terminated | outcome.truncated).cpu().numpy()
    if playing.any():
        warn(f"An episode was cut after {max_steps:,} steps. Give the environment a time limit, or change max_steps.")
    observations, others = (tree_map(lambda *rows: np.stack(rows, 1), *history) for history in (seen, steps))

    def episode(i: int) -> Episode:
        name = f"episode {first + i}"
        own = tree_map(lambda x: x[i, : lengths[i] + 1], observations), *tree_map(lambda x: x[i, : lengths[i]], others)
        keys = "observations", "actions", "rewards", "terminations"
        return Episode(name, *(as_arrays(f"{name}/{key}", rows) for key, rows in zip(keys, own, strict=True)))

    return [episode(i) for i in range(env.num_envs)]


def _ask(function: Callable[[Any], Any], env: TensorEnv, obs: Tree) -> Tree:
    def answer(i: int) -> Tree:
        action = as_arrays("the policy's action", function(tree_map(lambda x: x[i], obs)))
        if action is None:
            raise SettingError("The policy returned None. It must return an action.")
        return conformed("policy's actions", tree_map(lambda x: x[None], action), env.action_space)

    def batched(leaf: gym.Space, *rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.concatenate(rows).astype(leaf.dtype)).to(env.device)

    answers = (clipped(answer(i), env.action_space) for i in range(env.num_envs))
    return tree_map(batched, space_tree(env.action_space), *answers)


def _copied(tensors: Tree) -> Tree:
    """An environment may overwrite its tensors on the next step."""
    return tree_map(lambda x: x.numpy(force=True).copy(), tensors)
