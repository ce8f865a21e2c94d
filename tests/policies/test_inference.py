import numpy as np
import pytest
import torch

import cptrl
from cptrl import InputError


@pytest.fixture
def market(make_prices):
    return cptrl.trading.Market(make_prices(), horizon=5)


@pytest.mark.parametrize("policy", ["gru", "mlp", torch.nn.LSTM(6, 4)])
def test_stepwise_inference_matches_training(market, policy, device):
    agent = cptrl.CPTPG(market, cptrl.Preference(), policy, device=device).learn(3000)
    batch = agent.cohort.trainer.collect_batch(4)[0].map_tensors(lambda x: x[:, 0].cpu())
    batch_state = single_state = rewards = None
    tolerance = 1e-4 if device.type == "cpu" else 5e-3  # a GPU trains in float16
    steps = zip(batch.inputs, batch.action_parameters, batch.rewards, strict=True)
    for inputs, logits, next_rewards in steps:
        observations, expected = inputs[:-2].T.numpy(), logits.softmax(0).T.numpy()
        actual, batch_state = agent.distribution(observations, batch_state, reward=rewards)
        assert actual == pytest.approx(expected, abs=tolerance)
        reward = None if rewards is None else rewards[2].item()
        actual, single_state = agent.distribution(
            observations[2].tolist(), single_state, reward=reward
        )
        assert actual == pytest.approx(expected[2], abs=tolerance)
        rewards = next_rewards


def test_predict_samples_the_distribution_or_takes_its_mode(market):
    agent = cptrl.CPTPG(market, cptrl.Preference()).learn(3000)
    probabilities, _ = agent.distribution(np.zeros(4))
    actions, _ = agent.predict(np.zeros((20_000, 4)))
    assert np.bincount(actions) / 20_000 == pytest.approx(probabilities, abs=0.015)
    assert agent.predict(np.zeros(4), deterministic=True)[0] == probabilities.argmax()


def test_invalid_arguments_are_named(market):
    agent, observation = cptrl.CPTPG(market, cptrl.Preference()), np.zeros(4)
    _, state = agent.predict(observation)
    for call, message in [
        (lambda: agent.predict(observation, state), "reward="),
        (lambda: agent.predict(np.zeros(5)), "must have shape"),
        (lambda: agent.predict(observation + np.nan), "NaN"),
        (lambda: agent.predict(np.zeros((2, 4)), state, reward=[0, 0]), "same batch size"),
        (lambda: agent.predict(observation, state._replace(time=4), reward=0), "at most 5 steps"),
        (lambda: agent.predict(observation, action_mask=[0, 0, 0]), "at least one true"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
