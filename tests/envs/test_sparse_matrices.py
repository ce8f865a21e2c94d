import numpy as np
import pytest
import torch
from scipy import sparse

from cptrl import FiniteMDP, InputError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

LAYOUTS = {
    "dense": lambda array: array,
    "scipy list": lambda array: [sparse.csr_matrix(x) for x in array.swapaxes(0, 1)],
    "scipy object array": lambda array: np.array(LAYOUTS["scipy list"](array), dtype=object),
    "mixed list": lambda array: (array[:, 0], *map(sparse.lil_array, array.swapaxes(0, 1)[1:])),
    "scipy stacked": lambda array: sparse.csc_array(array.reshape(-1, len(array))),
    "scipy 3-D": sparse.coo_array,
    "torch list": lambda array: [x.to_sparse_csr() for x in torch.tensor(array).unbind(1)],
    "torch stacked": lambda array: torch.tensor(array).flatten(0, 1).to_sparse_csr(),
    "torch 3-D": lambda array: torch.tensor(array).to_sparse(),
    "torch hybrid": lambda array: torch.tensor(array).to_sparse(2),
}


def make_arrays(action_count):
    rng, shape = np.random.default_rng(0), (4, action_count, 4)
    weights = rng.random(shape) * (rng.random(shape) < 0.4) + np.eye(4)[:, None]
    return weights / weights.sum(-1, keepdims=True), rng.integers(-2, 3, shape).astype(float)


def assert_matches_arrays(mdp, transitions, rewards):
    states, actions, _ = np.indices(mdp.probabilities.shape)
    index, is_possible = (states, actions, mdp.next_states.numpy()), mdp.probabilities.numpy() > 0
    actual = np.zeros_like(transitions)
    np.add.at(actual, index, mdp.probabilities.numpy())
    np.testing.assert_allclose(actual, transitions)
    expected_rewards = np.broadcast_to(rewards, transitions.shape)[index]
    np.testing.assert_equal(mdp.rewards.numpy()[is_possible], expected_rewards[is_possible])


@pytest.mark.parametrize("action_count", [2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_mdp(layout, action_count):
    transitions, rewards = make_arrays(action_count)
    for convert_rewards in LAYOUTS.values():
        mdp = FiniteMDP.from_dense(LAYOUTS[layout](transitions), convert_rewards(rewards))
        assert_matches_arrays(mdp, transitions, rewards)


@pytest.mark.parametrize("action_count", [2, 4])
def test_rewards_by_state_by_pair_or_per_action(action_count):
    transitions, rewards = make_arrays(action_count)
    by_pair, by_state = rewards[..., :1], rewards[:, :1, :1]
    for argument, expected in [
        (by_pair[..., 0], by_pair),
        (by_pair.ravel(), by_pair),
        (sparse.csr_array(by_pair[..., 0]), by_pair),
        (by_state.ravel(), by_state),
        (sparse.csr_array((4, action_count)), 0),
        (list(rewards.swapaxes(0, 1)), rewards),
    ]:
        mdp = FiniteMDP.from_dense(LAYOUTS["scipy list"](transitions), argument)
        assert_matches_arrays(mdp, transitions, expected)


def test_duplicates_add_up_and_stored_zeros_are_dropped():
    matrix = sparse.coo_array(([0.5, 0.5, 0, 1], ([0, 0, 0, 1], [1, 1, 0, 1])))
    mdp = FiniteMDP.from_dense(matrix, [1, 0])
    assert (mdp.probabilities.tolist(), mdp.next_states.tolist()) == ([[[1]]] * 2, [[[1]]] * 2)
    assert matrix.nnz == 4


def test_hundred_thousand_states_are_not_made_dense():
    state_count = 100_000  # 160 GB as a dense array
    stay = sparse.eye_array(state_count)
    advance = (stay + sparse.eye_array(state_count, k=1)) / 2
    mdp = FiniteMDP.from_dense([stay, advance], [stay, 6 * advance], terminal=[state_count - 1])
    assert mdp.probabilities.shape == (state_count, 2, 2)
    assert mdp.next_states[77_777, 1].tolist() == [77_777, 77_778]
    assert mdp.rewards[77_777].tolist() == [[1, 0], [3, 3]]


def make_matrix_with_dense_row(state_count=10**6):
    return sparse.vstack(
        [np.full((1, state_count), 1e-6), sparse.eye_array(state_count).tocsr()[1:]]
    )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: FiniteMDP.from_dense(sparse.eye_array(3, 2), [0, 0]), r"got \[3, 2\]"),
        (lambda: FiniteMDP.from_dense([sparse.eye_array(n) for n in (2, 3)], [0]), "per action"),
        (lambda: FiniteMDP.from_dense(sparse.eye_array(2) / 2, [0, 0]), "sum to 1"),
        (lambda: FiniteMDP.from_dense(sparse.eye_array(2) * np.nan, [0, 0]), "NaN"),
        (lambda: FiniteMDP.from_dense(sparse.csr_array((2, 2)), [0, 0]), "only zeros"),
        (lambda: FiniteMDP.from_dense(sparse.eye_array(2), sparse.eye_array(3)), "rewards must"),
        (lambda: FiniteMDP.from_dense(make_matrix_with_dense_row(), np.zeros(10**6)), "padded"),
        (lambda: FiniteMDP(torch.ones(1, 1, 1).to_sparse(), [[[0]]], [[[0]]]), "from_dense"),
    ],
)
def test_invalid_matrices_raise(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
