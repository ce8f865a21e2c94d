"""Construction and initialisation of the built-in feature extractors."""

import torch
from torch import nn


@torch.no_grad()
def create_gru(input_size: int, hidden_size: int) -> nn.Module:
    """Create a GRU initialised as a nearly linear filter with a memory of about ten steps.

    With torch's initialisation the hidden state decays in two or three steps, so no gradient
    reaches longer dependencies.
    """
    gru, gate_rows = nn.GRU(input_size, hidden_size), 2 * hidden_size
    input_weight, hidden_weight, input_bias, hidden_bias = gru.parameters()
    for tensor in (input_weight[:gate_rows], hidden_weight[:gate_rows], input_bias, hidden_bias):
        tensor.zero_()
    input_weight.mul_(0.3)
    nn.init.orthogonal_(hidden_weight[gate_rows:], gain=1.8)  # the reset gate, at 0.5, halves this
    # Update gate biases: mostly short time constants, and a few long ones.
    input_bias[hidden_size:gate_rows] = torch.linspace(-8, 2, hidden_size)
    return gru


def create_mlp(input_size: int, hidden_size: int) -> nn.Module:
    """Create two ReLU layers of `hidden_size` units."""
    first, second = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def create_critic(input_size: int, hidden_size: int) -> nn.Module:
    """Create a value network that shares no weights with the actor."""
    return nn.Sequential(create_mlp(input_size, hidden_size), nn.Linear(hidden_size, 1))
