import copy
import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import triton
from gymnasium.spaces import Box, Discrete
from scipy import stats
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cptrl
from cptrl.algorithms.cptpg.trainer import Trainer
from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backends import selection
from cptrl.rollouts.backends.manual_backprop.gru import ManualGRU
from cptrl.rollouts.backends.triton.backend import BACKWARD_LAUNCH, FORWARD_LAUNCH, TritonBackend
from cptrl.rollouts.noise import ActionNoise
from cptrl.utils.stacking import stack_modules

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def create_policies(body, member_count, device, observation_size=5, actions=None, hidden_size=48):
    torch.manual_seed(0)
    space, actions = Box(-1, 1, (observation_size,)), actions or Discrete(3)
    policies = [Policy(space, actions, 9, body, hidden_size) for _ in range(member_count)]
    for policy in policies:
        for tensor in (*policy.parameters(), policy.scaler.shift):
            tensor.data.add_(torch.randn_like(tensor) * tensor.shape[-1] ** -0.5 / 2)
    return [policy.to(device) for policy in policies]


def compute_reference(policies, inputs, readout_gradients):
    """Readouts and parameter gradients by float64 autograd."""
    readouts, gradients = [], []
    for index, policy in enumerate(policies):
        policy = copy.deepcopy(policy).double()
        readouts.append(policy(inputs[:, index].double())[0].pack())
        weights = readout_gradients[:, index].double()
        gradients.append(torch.autograd.grad(readouts[-1], list(policy.parameters()), weights))
    return torch.stack(readouts, 1).detach(), [torch.stack(x) for x in zip(*gradients, strict=True)]


def assert_matches_autograd(backend, step_count, episode_count, tolerance):
    policy, shape = backend.policies[0], (step_count, len(backend.policies))
    inputs = torch.randn(*shape, policy.input_size, episode_count).to(policy.device)
    inputs[0, :, 0, 0] = 50  # beyond the normaliser's clip limit
    weights = torch.randn(*shape, policy.readout.out_features, episode_count).to(policy.device)
    lengths = torch.randint(1, step_count + 1, (episode_count,))  # ragged episodes
    weights *= (torch.arange(step_count).view(-1, 1, 1, 1) < lengths).to(policy.device)
    expected_readouts, expected_gradients = compute_reference(backend.policies, inputs, weights)

    def roll_out(step_capacity):
        backend.start_rollout(step_capacity, episode_count)
        with torch.inference_mode():
            return torch.stack([backend.forward_step(step) for step in inputs])

    def assert_close(actual, expected):
        assert actual.shape == expected.shape
        assert actual.double().dist(expected) <= tolerance * expected.norm() + 1e-6

    assert_close(roll_out(1), expected_readouts)
    for record in (lambda: roll_out(9), lambda: backend.forward_sequence(inputs)):
        assert_close(record(), expected_readouts)
        for pair in zip(backend.backpropagate(inputs, weights), expected_gradients, strict=True):
            assert_close(*pair)


def create_backend(policies, name):
    backend = selection.select_backend(policies, stack_modules(policies), name)
    assert backend.name == name
    return backend


@pytest.mark.parametrize("name", ["eager", "manual_backprop"])
@pytest.mark.parametrize("body", ["gru", "mlp"])
@pytest.mark.parametrize(("member_count", "hidden_size"), [(1, 48), (3, 1), (2, 48)])
def test_backends_match_float64_autograd(name, body, member_count, hidden_size, device):
    actions = Box(-1, 1, (2,)) if member_count == 2 else None
    policies = create_policies(body, member_count, device, actions=actions, hidden_size=hidden_size)
    backend = create_backend(policies, name)
    for step_count, episode_count in (
        (9, 300),
        (1, 1),
        (4, 57),
        (2, 1024),
    ):  # one buffer serves each in turn
        assert_matches_autograd(
            backend, step_count, episode_count, 1e-3 if device.type == "cpu" else 5e-3
        )


@pytest.mark.parametrize("defect", [lambda x: 2 * x, lambda x: x.missing_attribute])
def test_a_defective_backend_warns_once_and_falls_back(defect, monkeypatch, recwarn):
    forward_step = ManualGRU.forward_step
    monkeypatch.setattr(ManualGRU, "forward_step", lambda *args: defect(forward_step(*args)))
    monkeypatch.setattr(selection, "_verification_results", {})
    policies = create_policies("gru", 1, "cpu")
    for _ in range(2):
        assert selection.select_backend(policies, stack_modules(policies), "auto").name == "eager"
    assert ["without the manual_backprop backend" in str(x.message) for x in recwarn] == [True]


def test_action_noise_depends_only_on_seed_episode_and_step(device):
    seeds = torch.tensor([5, 2**62 + 1], device=device)
    whole = ActionNoise(seeds).generate(range(9), 2, 30)
    part = ActionNoise(seeds[1:].cpu(), first_episode=10).generate(range(4, 7), 2, 5)
    assert whole[4:7, 1:, :, 10:15].cpu().equal(part)


def test_action_noise_is_uniform_and_independent():
    noise = ActionNoise(torch.arange(4)).generate(range(64), 2, 2000).double()
    assert 0 <= noise.min() <= noise.max() < 1
    assert stats.kstest(noise.flatten(), "uniform").pvalue > 1e-3
    for axis in range(4):
        pairs = (noise * 8).long().movedim(axis, 0)
        counts = (pairs[0::2] * 8 + pairs[1::2]).flatten().bincount()
        assert stats.chisquare(counts).pvalue > 1e-3
    for axis in (0, 3):  # sums along an episode and along a step have the variance of independence
        variance = noise.sum(axis).var() / noise.shape[axis]
        assert variance.item() == pytest.approx(1 / 12, rel=0.2)


@pytest.mark.skipif(
    not (torch.cuda.is_available() or IS_INTERPRETED), reason="run by the next test"
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
@pytest.mark.parametrize("body", ["gru", "mlp"])
@pytest.mark.parametrize(
    ("member_count", "observation_size", "hidden_size", "actions"),
    [(1, 5, 64, Discrete(3)), (2, 14, 5, Box(-1, 1, (9,)))],
)
def test_triton_kernels_match_float64_autograd(
    dtype, tolerance, body, member_count, observation_size, hidden_size, actions, monkeypatch
):
    device = "cpu" if IS_INTERPRETED else "cuda"
    if dtype is torch.float32 and not IS_INTERPRETED:
        pytest.skip("float32 only separates the kernels' logic from rounding")
    if body == "mlp" and dtype is torch.float16:
        tolerance = 0.05  # rounding switches a few ReLUs
    monkeypatch.setattr(TritonBackend, "dtype", dtype)
    policies = create_policies(body, member_count, device, observation_size, actions, hidden_size)
    backend = create_backend(policies, "triton")
    for step_count, episode_count in ((4, 70), (1, 1)):
        assert_matches_autograd(backend, step_count, episode_count, tolerance)


@pytest.mark.skipif(not IS_INTERPRETED, reason="run by the next test")
@pytest.mark.parametrize("policy", ["gru", "mlp"])
def test_triton_trains_as_eager_does_with_masks_and_early_ends(policy, masked_mdp):
    gradients = []
    for backend in ("triton", "eager"):
        settings = {"device": "cpu", "hidden_size": 7, "batch_episodes": 37, "epochs": 2}
        agent = cptrl.CPTPG(
            masked_mdp, cptrl.Preference.cvar(0.5), policy, backend=backend, **settings
        )
        agent.policy.readout.weight.data.normal_(generator=torch.Generator().manual_seed(0))
        trainer = Trainer([agent], agent.processes)
        trainer.prepare_iteration([1])  # the learning rate is 0
        result = trainer.run_iteration(37)
        assert trainer.backend.name == backend
        assert result.batch.action_mask is not None
        assert result.batch.active_mask is not None
        gradients.append(result.gradient)
    assert gradients[0].dist(gradients[1]) < 0.02 * gradients[1].norm()


@pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="its interpreter needs an old numpy"
)
def test_kernels_pass_under_the_interpreter():
    """Triton reads TRITON_INTERPRET on import, so these tests need their own process."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_triton"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "10 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("body", ["gru", "mlp"])
def test_kernels_compile_for_the_gpu(body, capability):
    """The interpreter accepts code that the compiler rejects."""
    kernels = import_module(f"cptrl.rollouts.backends.triton.{body}_kernels")
    sizes = {"INPUT_SIZE": 9, "OUTPUT_SIZE": 4, "INPUTS": 16, "HIDDEN": 64, "OUTPUTS": 16}
    half_pointers = ("input_weight", "hidden_weight", "output_weight", "hidden", "next_hidden")
    launches = {kernels.forward_kernel: FORWARD_LAUNCH, kernels.backward_kernel: BACKWARD_LAUNCH}
    for kernel, launch in launches.items():
        options = dict(launch)
        constants = sizes | {"BLOCK": options.pop("BLOCK")}
        signature = dict.fromkeys(kernel.arg_names, "*fp32")
        signature |= {x: "i32" for x in signature if x.endswith(("_stride", "_count"))}
        signature |= {x: "*fp16" for x in half_pointers if x in signature}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 99 * 1024  # the limit of consumer cards
