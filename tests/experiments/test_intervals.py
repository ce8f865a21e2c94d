import numpy as np
from scipy import stats

from experiments.common.intervals import compute_mean_interval
from experiments.common.study import Study


def test_interval_matches_students_t():
    values = np.random.default_rng(0).normal(size=(3, 5))
    expected = stats.ttest_1samp(values, 0, axis=-1).confidence_interval()
    np.testing.assert_allclose(compute_mean_interval(values)[1:], expected)


def test_one_value_has_no_interval(tmp_path):
    study = Study(range(1), 1.0, "cpu", 1, "test", tmp_path, None)
    row = study.add_result("x", 2.0, exact=3)
    assert row == {"quantity": "x", "published": None, "exact": 3, "ours": 2}
