"""The policy network and its critic."""

import inspect
from typing import Any, NamedTuple, Self

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn.functional import linear

from cptrl.envs.spaces import collect_discrete_ranges, encode_observation, get_space_layout
from cptrl.errors import InputError
from cptrl.policies.distributions import create_head
from cptrl.policies.networks import create_critic, create_gru, create_mlp
from cptrl.policies.normalization import RunningNormalizer

TABLE_GAIN = 5.0  # lets a table of logits use the learning rate of a network


class PolicyOutput(NamedTuple):
    action_parameters: Tensor
    """Logits, or means and log standard deviations: `[..., head.parameter_count, episodes]`."""
    value: Tensor
    """The critic's estimate, `[..., episodes]`."""

    @classmethod
    def unpack(cls, readout: Tensor) -> Self:
        """Split the output layer's `[..., head.parameter_count + 1, episodes]`."""
        return cls(readout[..., :-1, :], readout[..., -1, :])

    def pack(self) -> Tensor:
        return torch.cat([self.action_parameters, self.value.unsqueeze(-2)], -2)


class Policy(nn.Module):
    """An input normaliser, a feature extractor and a linear output layer.

    The inputs are the observation, the elapsed fraction of the horizon and the cumulative reward.
    The output layer's last row is the critic. Its gradient does not reach the feature extractor,
    because it would dominate the actor's where returns are mostly noise, as in a market.

    Args:
        observation_space: The space of one observation.
        action_space: The space of one action.
        horizon: The maximum episode length, in steps.
        body: The feature extractor: `gru`, `mlp`, `tabular`, or a module that maps
            `[steps, episodes, inputs]` to features. A recurrent one also takes and returns its
            hidden state, as `nn.GRU` does.
        hidden_size: The width of the built-in networks.
        markov: Whether the actor sees only the observation. The critic, which needs all inputs,
            is then a separate network.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        horizon: int,
        body: str | nn.Module = "gru",
        hidden_size: int = 64,
        markov: bool = False,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.horizon = horizon
        self.uses_action_masks: bool | None = False
        """Whether a rollout has had an action mask. None if the stored format did not record it."""
        self.head = create_head(action_space)
        self.input_size = spaces.flatdim(observation_space) + 2
        self._discrete_ranges = collect_discrete_ranges(observation_space)
        self.scaler = RunningNormalizer(self.input_size)
        self.kind = body if isinstance(body, str) else "custom"
        self.tabular = self.kind == "tabular"
        markov = markov or self.tabular
        self.critic = create_critic(self.input_size, hidden_size) if markov else None
        actor_input_size = self.input_size - 2 * markov
        if self.tabular and not isinstance(observation_space, spaces.Discrete):
            raise InputError(f"A tabular policy needs Discrete states, not {observation_space}.")
        if isinstance(body, str):
            create_body = create_gru if body == "gru" and not markov else create_mlp
            body = nn.Identity() if self.tabular else create_body(actor_input_size, hidden_size)
        self.body = body
        self.recurrent = len(inspect.signature(self.body.forward).parameters) > 1
        self._gru_parameters = tuple(self.body.parameters()) if self.kind == "gru" else ()
        if markov and self.recurrent:
            raise InputError("With markov=True, the policy's forward must take one argument.")
        for module in self.body.float().modules():
            # Dropout would make log-probabilities irreproducible. cuDNN needs training mode.
            module.training = isinstance(module, nn.RNNBase)
            if isinstance(module, nn.RNNBase):
                module.dropout = 0
        feature_count = self._infer_feature_count(actor_input_size)
        output_size = self.head.parameter_count + (not markov)
        self.readout = nn.Linear(feature_count, output_size, bias=not self.tabular)
        for parameter in self.readout.parameters():
            nn.init.zeros_(parameter)  # the first batch is then independent of the normaliser
        self.float()

    @property
    def device(self) -> torch.device:
        return self.readout.weight.device

    def validate_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Raise unless an environment with these spaces matches this policy."""
        if (
            get_space_layout(observation_space) != get_space_layout(self.observation_space)
            or action_space != self.action_space
        ):
            raise InputError(
                f"The agent observes {self.observation_space} and acts in {self.action_space},"
                f" but this environment has {observation_space} and {action_space}."
            )

    def build_inputs(
        self, observation: Any, time: int | Tensor, cumulative_reward: Tensor
    ) -> Tensor:
        """Encode one step of a batch as `[1, input_size, episodes]`.

        Args:
            observation: A batch of observations, with the episode as the first axis.
            time: The step index from 0, as an int or a scalar tensor.
            cumulative_reward: The sum of each episode's earlier rewards, `[episodes]`.
        """
        reward_row = cumulative_reward.float().unsqueeze(0)
        rows = encode_observation(
            self.observation_space, observation, reward_row.device, self._discrete_ranges
        )
        time_row = torch.empty_like(reward_row).fill_(time / self.horizon)
        return torch.cat([*rows, time_row, reward_row]).unsqueeze(0)

    def forward(self, inputs: Tensor, hidden_state: Any = None) -> tuple[PolicyOutput, Any]:
        """Map `[steps, input_size, episodes]` to each step's outputs and the next hidden state."""
        normalized, readout = self.scaler.forward(inputs).mT, self.readout
        if self.critic is not None:
            actor_inputs = TABLE_GAIN * inputs.mT if self.tabular else normalized
            action_parameters = readout(self.body(actor_inputs[..., :-2]))
            return PolicyOutput(action_parameters.mT, self.critic(normalized)[..., 0]), None
        features, hidden_state = self._extract_features(normalized, hidden_state)
        weight, bias = readout.weight, readout.bias
        if not features.requires_grad:
            return PolicyOutput.unpack(linear(features, weight, bias).mT), hidden_state
        action_parameters = linear(features, weight[:-1], bias[:-1])
        value = linear(features.detach(), weight[-1:], bias[-1:])
        return PolicyOutput(action_parameters.mT, value[..., 0]), hidden_state

    def _extract_features(self, inputs: Tensor, hidden_state: Any) -> tuple[Tensor, Any]:
        if not self.recurrent:
            return self.body(inputs), None
        if self._gru_parameters and inputs.shape[0] == 1:  # faster than nn.GRU, and exportable
            shape = (inputs.shape[1], self._gru_parameters[1].shape[1])
            previous = inputs.new_zeros(shape) if hidden_state is None else hidden_state[0]
            hidden_state = torch.gru_cell(inputs[0], previous, *self._gru_parameters).unsqueeze(0)
            return hidden_state, hidden_state
        features, hidden_state = self.body(inputs, hidden_state)
        return features, hidden_state

    @torch.no_grad()
    def _infer_feature_count(self, input_size: int) -> int:
        """Run the body on test inputs, which also initialises lazy modules."""
        rule = f"The policy must map [steps, episodes, {input_size}] to [steps, episodes, features]"
        if getattr(self.body, "batch_first", False):
            raise InputError(f"{rule}, so it cannot be batch_first.")
        try:
            inputs = torch.linspace(-1, 1, 6 * input_size, dtype=torch.float32).view(3, 2, -1)
            features, _ = self._extract_features(inputs, None)
            first, hidden_state = self._extract_features(inputs[:1], None)
            stepwise = torch.cat([first, self._extract_features(inputs[1:], hidden_state)[0]])
            step_count, episode_count, feature_count = features.shape
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{rule}: {error}") from error
        if (step_count, episode_count) != (3, 2):
            raise InputError(f"{rule}, but {list(inputs.shape)} gave {list(features.shape)}.")
        if not torch.allclose(stepwise, features, atol=1e-4):
            raise InputError(
                "The policy must not look ahead, and must carry the past in its hidden state."
            )
        return int(feature_count)
