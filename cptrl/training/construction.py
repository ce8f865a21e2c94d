"""Construction of a learner's preference and policy from its arguments."""

import copy

import torch
from gymnasium.spaces import flatdim
from torch import nn

from cptrl.envs.batched import BatchedEnv
from cptrl.envs.spaces import describe_space
from cptrl.policies.actor_critic import Policy
from cptrl.preference import Preference, Valuation, copy_unbatched_preference
from cptrl.utils.devices import check_memory
from cptrl.utils.seeds import spawn_seeds
from cptrl.utils.validation import validate_choice

_BYTES_PER_WEIGHT = 24  # with its gradient and the optimiser's moments


def prepare_preference(
    preference: Preference, device: torch.device, valuation: Valuation = "total"
) -> Preference:
    """Return a fixed copy on `device`. Raises if it was fitted under another `valuation`."""
    prepared = copy_unbatched_preference(preference, device)
    prepared.validate_valuation(valuation)
    return prepared


def create_policy(
    env: BatchedEnv, body: str | nn.Module, hidden_size: int, markov: bool, seed: int
) -> Policy:
    """Create a policy on the CPU from the user's `seed`, leaving the global generator unchanged."""
    if not isinstance(body, nn.Module):
        validate_choice("policy", body, ("gru", "mlp", "tabular"))
    spaces = (env.observation_space, env.action_space)
    for space in spaces:
        describe_space(space)  # raises for a space that could not be saved
    size = sum(map(flatdim, spaces))
    advice = f"Lower hidden_size, or the size of an observation and an action ({size:,})."
    check_memory(_BYTES_PER_WEIGHT * hidden_size * (size + hidden_size), "cpu", advice)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(spawn_seeds(seed).weights)
        body = copy.deepcopy(body).cpu() if isinstance(body, nn.Module) else body
        return Policy(*spaces, env.horizon, body, hidden_size, markov)
