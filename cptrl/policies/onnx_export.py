"""ONNX export of one policy step, including input normalisation."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy
from cptrl.policies.distributions import Gaussian
from cptrl.storage.files import format_json, write_atomically

FORMAT_VERSION = 1
_VERIFICATION_STEP_COUNT = 32
_TOLERANCE = 1e-3


class _SingleStepPolicy(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """Take the model's inputs in order. The last, `action_mask`, may be absent."""
        observation, step, cumulative_reward, hidden_state, *masks = arguments
        policy = self.policy
        inputs = torch.cat([observation, step / policy.horizon, cumulative_reward]).view(1, -1, 1)
        state = hidden_state.view(1, 1, -1) if policy.recurrent else None
        output, state = policy(inputs, state)
        mask = masks[0].unsqueeze(1) != 0 if masks else None
        parameters = policy.head.get_parameters(output.action_parameters[0], mask)[0]
        if mask is not None:  # a mask that allows nothing gives zeros, not a uniform distribution
            parameters = parameters * mask[:, 0]
        return parameters, state.flatten() if policy.recurrent else torch.zeros_like(hidden_state)


def export_onnx(
    policy: Policy, path: str | os.PathLike[str], metadata: Mapping[str, object] | None = None
) -> float:
    """Write one step of `policy` as an ONNX model, after verifying it with onnxruntime.

    The inputs are float32 vectors: the flattened `observation`, the `step` index from 0, the
    cumulative reward `total`, and the hidden state `memory`, initially zeros. The outputs are
    `probabilities` (`mean_and_spread` for a Box action space) and `next_memory`.

    A policy that was trained with masks also requires `action_mask`, `[choices]`, non-zero where an
    action is allowed. If that is unknown, as for older agent files, the input is optional.

    Args:
        policy: A built-in policy.
        path: The file to write, atomically.
        metadata: Extra entries for the JSON in the model's `cptrl` metadata property.

    Returns:
        The maximum absolute difference between the outputs of onnxruntime and torch.
    """
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError('ONNX export requires pip install ".[onnx]".')
    if policy.kind == "custom":
        raise InputError("Only the built-in policies can be exported.")
    module = _SingleStepPolicy(copy.deepcopy(policy).cpu()).requires_grad_(False).eval()
    steps = _sample_inputs(module.policy)
    output_name = "mean_and_spread" if isinstance(policy.head, Gaussian) else "probabilities"
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            tuple(steps[0].values()),
            input_names=list(steps[0]),
            output_names=[output_name, "next_memory"],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    description = {"version": FORMAT_VERSION, "horizon": policy.horizon, **(metadata or {})}
    program.model.metadata_props["cptrl"] = format_json(description, keep_infinity=True)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
    model = program.model_proto
    if "action_mask" in steps[0] and policy.uses_action_masks is None:
        from onnx.numpy_helper import from_array

        # An initializer with the name of an input is that input's default value.
        default_mask = np.ones(policy.head.parameter_count, np.float32)
        model.graph.initializer.append(from_array(default_mask, "action_mask"))
    model_bytes = model.SerializeToString()
    if not (difference := _compute_max_difference(module, model_bytes, steps)) < _TOLERANCE:
        raise InputError(f"onnxruntime differs from torch by {difference:g}. Nothing was written.")
    write_atomically(Path(path), model_bytes)
    return difference


def _sample_inputs(policy: Policy) -> list[dict[str, Tensor]]:
    """Sample the model's inputs, with the means and standard deviations observed in training."""
    rng, scaler, steps = np.random.default_rng(0), policy.scaler, []
    memory = torch.zeros(policy.readout.in_features if policy.recurrent else 1, device="cpu")
    for index in range(_VERIFICATION_STEP_COUNT):
        noise = torch.from_numpy(rng.normal(size=policy.input_size)).float()
        inputs = (noise - scaler.shift.flatten()) / scaler.scale.flatten()
        inputs[-2] = index % policy.horizon
        observation, step, total = map(torch.clone, inputs.split([len(inputs) - 2, 1, 1]))
        steps.append({"observation": observation, "step": step, "total": total, "memory": memory})
        if policy.uses_action_masks is not False and not isinstance(policy.head, Gaussian):
            mask = rng.random(policy.head.parameter_count) < 0.7
            steps[-1]["action_mask"] = torch.from_numpy(mask).float()
    return steps


def _compute_max_difference(
    module: _SingleStepPolicy, model_bytes: bytes, steps: list[dict[str, Tensor]]
) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only: it warns about an input with a default value
    session = onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    differences, hidden_state = [], steps[0]["memory"]
    for step in steps:
        inputs = step | {"memory": hidden_state}
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        _, hidden_state = expected_outputs = module(*inputs.values())
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            differences.append(np.abs(actual - expected.numpy()).max())
    return float(np.max(differences))


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress warnings unrelated to this model, such as those about torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
