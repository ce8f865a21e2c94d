import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal

from cptrl import InputError
from cptrl.envs.spaces import (
    build_space,
    collect_discrete_ranges,
    describe_space,
    encode_observation,
)
from cptrl.policies.distributions import create_head

UNIFORM_GRID = (torch.arange(10_000) + 0.5)[None] / 10_000


def test_choices_match_torch_distributions():
    head = create_head(spaces.MultiDiscrete([3, 2], start=[5, -1]))
    logits = torch.tensor([0.3, -1, 2, 0.5, 0])
    outputs = logits[:, None].expand(-1, 10_000)
    raw_actions = head.sample_actions(outputs, None, UNIFORM_GRID.expand(2, -1))
    parts = [Categorical(logits=part) for part in logits.split([3, 2])]
    for row, part in zip(raw_actions, parts, strict=True):
        torch.testing.assert_close(row.bincount() / 10_000, part.probs, atol=2e-4, rtol=0)
    evaluation = head.evaluate_actions(outputs, None, raw_actions)
    torch.testing.assert_close(
        evaluation.log_prob, parts[0].log_prob(raw_actions[0]) + parts[1].log_prob(raw_actions[1])
    )
    torch.testing.assert_close(evaluation.entropy[0], parts[0].entropy() + parts[1].entropy())
    assert head.convert_actions(raw_actions)[[0, -1]].tolist() == [[5, -1], [7, 0]]


@pytest.mark.parametrize("noise", [0, 0.5, 1 - 2**-24])
def test_a_masked_action_is_never_sampled(noise):
    outputs = torch.randn(5, 5000, generator=torch.Generator().manual_seed(0)) * 3
    mask = torch.tensor([False, True, False, True, False])[:, None]
    raw_actions = create_head(spaces.Discrete(5)).sample_actions(
        outputs, mask, torch.full((1, 5000), float(noise))
    )
    assert set(raw_actions[0].tolist()) <= {1, 3}


def test_continuous_actions_are_normal_and_clipped_to_any_bounds():
    low, high = np.float32([2, 1, -np.inf]), np.float32([6, np.inf, np.inf])
    head = create_head(spaces.Box(low, high))
    outputs = torch.tensor([0.5, 0, -3, 1, 0, 1])[:, None].expand(-1, 10_000)
    raw_actions = head.sample_actions(outputs, None, UNIFORM_GRID.expand(3, -1))
    expected = Normal(outputs[:3], torch.tensor([[1], [1], [np.e]])).log_prob(raw_actions).sum(0)
    torch.testing.assert_close(head.evaluate_actions(outputs, None, raw_actions).log_prob, expected)
    actions = head.convert_actions(raw_actions)
    assert (actions[:, 0].min(), actions[:, 0].max(), actions[:, 1].min()) == (2, 6, 1)
    assert actions.median(0).values.tolist() == pytest.approx([5, 1, -3], abs=1e-3)
    assert actions[:, 2].std().item() == pytest.approx(np.e, rel=1e-3)


def test_observations_are_flattened_as_gymnasium_does_and_their_spaces_survive_json():
    space = spaces.Dict(
        z=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary((2, 2))]),
        a=spaces.Box(-np.inf, 1, (2, 3)),
        m=spaces.MultiDiscrete([[2, 3], [4, 2]]),
        seed=0,
    )
    assert build_space(describe_space(space)) == space
    observation = space.sample()
    rows = torch.cat(
        encode_observation(space, observation, torch.device("cpu"), collect_discrete_ranges(space))
    )
    assert rows[:, 0].tolist() == pytest.approx(spaces.flatten(space, observation).tolist())


def test_other_spaces_are_rejected():
    with pytest.raises(InputError, match="Text spaces"):
        describe_space(spaces.Text(3))
    with pytest.raises(InputError, match="Actions must"):
        create_head(spaces.Tuple([spaces.Discrete(2)]))
