import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector.utils import batch_space
from toys import MIXED_ACTIONS, assert_same

from hotloop.errors import FieldError, SpaceError
from hotloop.spaces import extract_action, policy_batch
from hotloop.trees import tree_leaves, tree_map

BOX = Box(np.float32([-2, 0]), np.float32([2, 10]))
OBS = torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def batch(space=BOX, action=((1, 7.5), (-2, 10)), **fields):
    """Two transitions, of which the second terminates."""
    logged = {"obs": OBS, "reward": [5.0, 6.0], "next_obs": OBS + 1, "terminated": [False, True]}
    return policy_batch(action=action, action_space=space, **logged | fields)


def test_box_actions_are_rescaled_and_a_terminal_next_action_is_zero_in_training_units():
    result = batch(next_action=[[2, 0], [math.nan, 99]], log_prob=[0.0, math.log(0.25)])
    assert result.action.tolist() == [[0.5, 0.5], [-1, 1]]
    assert result.next_action.tolist() == [[1, -1], [0, 0]]
    assert result.not_terminal.tolist() == [1, 0] and result.reward.tolist() == [5, 6]
    assert result.probability.tolist() == pytest.approx([1, 0.25])
    assert result.obs.equal(OBS) and result.next_obs.equal(OBS + 1) and result.legal is None


def test_discrete_actions_become_one_hot_and_a_missing_mask_allows_all():
    result = batch(Discrete(3, start=7), [9, 7], next_action=[8, math.nan], next_legal=[[1, 1, 0], [0, 0, 0]])
    assert result.action.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert result.next_action.tolist() == [[0, 1, 0], [0, 0, 0]]
    assert result.legal.tolist() == [[True] * 3] * 2 and result.next_legal.tolist() == [[1, 1, 0], [0, 0, 0]]
    assert result.probability is None and result.candidates is None


def test_extract_action_is_the_inverse_for_any_space():
    spaces = batch_space(MIXED_ACTIONS, 2)
    spaces.seed(0)
    logged = spaces.sample()
    result = batch(MIXED_ACTIONS, logged, next_action=logged, terminated=[True, True])
    assert_same(extract_action(result.action, MIXED_ACTIONS), tree_map(torch.as_tensor, logged), 1e-6)
    assert not any(leaf.any() for leaf in tree_leaves(result.next_action))


def test_candidates_pass_through_and_can_be_joined_to_the_observations():
    features = torch.arange(12.0).view(2, 3, 2)
    beside = batch(candidates=features, next_candidates=-features)
    joined = batch(candidates=features, next_candidates=-features, join_candidates=True)
    assert beside.obs.equal(OBS) and beside.candidates.equal(features) and joined.next_candidates.equal(-features)
    assert joined.obs[1].tolist() == [3, 4, 6, 7, 8, 9, 10, 11]
    assert joined.next_obs[0].tolist() == [2, 3, 0, -1, -2, -3, -4, -5]


def test_nested_observations_keep_their_dtypes():
    obs = {"camera": np.ones((2, 4, 4), np.uint8), "body": (np.zeros((2, 3)), [1, 2])}
    result = batch(obs=obs, next_obs=obs)
    assert tree_map(lambda x: x.dtype, result.obs) == {"camera": torch.uint8, "body": (torch.float64, torch.int64)}


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"action": [[1, 7.5], [3, 0]]}, SpaceError, "action cannot be rescaled. The value 3.0"),
        ({"next_action": [[math.nan, 0], [0, 0]]}, SpaceError, "next_action cannot be rescaled"),
        ({"space": Box(-np.inf, np.inf, (2,))}, SpaceError, "finite"),
        ({"space": Discrete(3, start=7), "action": [7, 0]}, SpaceError, "holds 0"),
        ({"space": Discrete(3), "action": [0.5, 1]}, SpaceError, "holds 0.5"),
        ({"space": MultiDiscrete([2, 3]), "action": [[1, 2], [2, 2]]}, SpaceError, "holds 2"),
        ({"legal": [[1], [1]]}, SpaceError, "legal needs Discrete"),
        ({"space": Discrete(3), "action": [0, 1], "legal": [[1, 1]] * 2}, FieldError, r"legal .* needs \[2, 3\]"),
        ({"action": [1, 7.5]}, FieldError, r"action has shape \(2,\), but needs \[2, 2\]"),
        ({"space": MIXED_ACTIONS, "action": {"gear": [7, 7]}}, FieldError, "must be nested"),
        ({"obs": OBS[:1]}, FieldError, r"obs .* needs \[2, \.\.\.\]"),
        ({"reward": [[5.0], [6.0]]}, FieldError, "one number for each row"),
        ({"log_prob": ["a", "b"]}, FieldError, "log_prob must be"),
        ({"candidates": OBS, "join_candidates": True}, FieldError, "next_candidates"),
    ],
)
def test_bad_rows_are_refused(fields, error, message):
    with pytest.raises(error, match=message):
        batch(**fields)
