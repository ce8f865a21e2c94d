"""What a GPU needs of the training loop, checked without one, and on one where there is."""

import math

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import cptrl
from cptrl.algorithms.cptpg import acceleration
from cptrl.envs import problems
from cptrl.rollouts.collection import step_rollout

TK = cptrl.Preference.tversky_kahneman()
POLICIES = ["gru", "mlp", pytest.param(nn.GRU(6, 8), id="autograd")]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def market(make_prices):
    return cptrl.trading.Market(make_prices(), horizon=6, interest=1e-4)


class HostReads(TorchFunctionMode):
    """Counts calls that hand a tensor's values to Python."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__array__")
        self.count += function.__name__ in reads
        return function(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Lists every kernel with the shapes of its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((str(function), [x.shape for x in args if isinstance(x, torch.Tensor)]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("epochs", "preference"), [(1, TK), (2, TK), (2, problems.averse())])
def test_between_log_points_shapes_are_fixed_and_nothing_is_read(
    market, policy, epochs, preference
):
    agent = cptrl.CPTPG(market, preference, policy, device="cpu", batch_episodes=32, epochs=epochs)
    counts = []
    with HostReads() as reads, Operations() as operations:
        agent.learn(32 * 6 * 6, lambda _: counts.append((reads.count, len(operations.calls))))
    (reads_before, first), (_, second), (reads_after, third) = counts[1:4]
    assert 0 < reads_before == reads_after
    assert operations.calls[first:second] == operations.calls[second:third]
    synchronizing = ("local_scalar", "nonzero", "masked_select", "unique", "eigh")
    assert not [
        name for name, _ in operations.calls[first:third] if any(x in name for x in synchronizing)
    ]


@pytest.mark.parametrize("policy", [*POLICIES, "continuous", "tabular"])
def test_no_tensor_is_made_on_the_default_device(market, policy):
    """With `meta` as the default, one made without naming its device would fail or hold nothing."""
    env, policy = {
        "continuous": (problems.Electricity(), "gru"),
        "tabular": (problems.busy_town(), "tabular"),
    }.get(policy, (market, policy))

    def run():
        agent = cptrl.CPTPG(env, TK, policy, device="cpu", validation_env=env, epochs=2).learn(600)
        action, _ = agent.predict(env.reset(1, torch.Generator()).observation)
        return cptrl.evaluate(agent, env, 50).cpt_value, action.tolist()

    expected = run()
    with torch.device("meta"):
        assert run() == expected


def test_a_step_compiles_as_one_graph(market, create_trainer):
    trainer, graphs = create_trainer(cptrl.CPTPG(market, TK, device="cpu").learn(500)), []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    expected = trainer.collect_batch(9)
    torch._dynamo.reset()
    trainer.step_function = torch.compile(step_rollout, fullgraph=True, backend=record_graph)
    trainer.prepare_iteration([0.5])
    torch.testing.assert_close(trainer.collect_batch(9), expected)
    assert 1 <= len(graphs) <= 4  # the first step, the middle ones and the last differ


@pytest.mark.parametrize("policy", POLICIES)
def test_every_device_computes_the_cpu_gradient(market, policy, device, create_trainer):
    agent = cptrl.CPTPG(market, TK, policy, device="cpu").learn(3000)
    other_agent = cptrl.CPTPG(market, TK, policy, device=device)
    other_agent.restore(agent.create_checkpoint())
    trainer, other_trainer = create_trainer(agent), create_trainer(other_agent)
    batch, _ = trainer.collect_batch(200)
    actual = other_trainer.update(batch.map_tensors(lambda x: x.to(device))).gradient
    expected = trainer.update(batch).gradient
    assert actual.device.type == device.type
    assert actual.cpu().dist(expected) <= 0.01 * expected.norm()


def test_a_failing_compiler_warns_and_training_continues(market, monkeypatch):
    def fail(*arguments):
        raise OSError("no compiler")

    expected = cptrl.CPTPG(market, TK, device="cpu").learn(1000)
    monkeypatch.setattr(torch, "compile", lambda function, **options: fail)
    with pytest.warns(RuntimeWarning, match="without torch.compile.*no compiler") as records:
        actual = cptrl.CPTPG(market, TK, device="cpu", compile=True).learn(1000)
    assert (len(records), actual.backend) == (1, "manual_backprop")
    torch.testing.assert_close(
        actual.policy.state_dict(), expected.policy.state_dict(), atol=0, rtol=0
    )


@requires_cuda
@pytest.mark.parametrize("name", ["market", "continuous", "masks", "early ends"])
@pytest.mark.parametrize("settings", [{}, {"policy": "mlp"}, {"hidden_size": 80}, {"markov": True}])
def test_captured_iterations_match_uncaptured_ones(name, settings, market, masked_mdp, monkeypatch):
    envs = {
        "continuous": problems.Electricity(),
        "masks": masked_mdp,
        "early ends": problems.casino(5),
    }
    env = envs.get(name, market)

    def train():
        return cptrl.CPTPG(env, TK, validation_env=env, batch_episodes=64, **settings).learn(
            12 * 64 * env.horizon
        )

    captured = train()
    monkeypatch.setattr(acceleration, "_MIN_ITERATIONS_TO_CAPTURE", math.inf)
    expected = train()
    assert captured.backend == f"{expected.backend}, CUDA graph"
    assert captured.best_value == pytest.approx(expected.best_value, rel=0.05, abs=1e-3)
    torch.testing.assert_close(
        *(x.last_policy.readout.weight for x in (captured, expected)), atol=0.02, rtol=0
    )


@requires_cuda
@pytest.mark.parametrize("side_effect", ["read", "count"])
def test_an_environment_with_host_side_effects_is_not_captured(side_effect):
    class HostEnv(problems.Electricity):
        step_count = 0

        def step(self, state, action, generator):
            if side_effect == "read":
                assert action.isfinite().all()
            self.step_count += side_effect == "count"
            return super().step(state, action, generator)

    agent = cptrl.CPTPG(HostEnv(), TK, batch_episodes=16).learn(3000)
    assert "no CUDA graph" in agent.backend
    assert torch.rand(3, device="cuda").isfinite().all()


def test_discrete_observations_are_encoded_in_one_graph():
    policy = cptrl.CPTPG(problems.casino(3), TK, device="cpu").policy
    arguments = torch.tensor([0, 2]), torch.tensor(1), torch.zeros(2)
    compiled = torch.compile(policy.build_inputs, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), policy.build_inputs(*arguments))
