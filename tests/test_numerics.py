"""The bounds and distances that the checks and `inspect` share."""

import numpy as np
import pytest

from steering.numerics.precision import is_finite, precision_of, rounded
from steering.numerics.subspaces import Cut, principal_angles

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("angle", [1e-7, 30, 89])
def test_principal_angles_of_a_line_and_a_plane(angle):
    line = np.array([np.cos(np.radians(angle)), 0, np.sin(np.radians(angle))])
    pair = np.outer(line, line), np.diag([1.0, 1, 0])
    assert principal_angles(*pair) == principal_angles(*pair[::-1]) == pytest.approx([angle])


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_values_show_the_precision_that_they_were_saved_in(precision):
    values = rounded(np.random.default_rng(0).normal(size=20), precision).astype(np.float64)
    assert precision_of(np.r_[values, np.nan]) == precision
    assert precision_of(np.eye(3)) == precision_of(np.array([1e30, 0.1])) == "float32"


def test_finite_means_finite_in_float32():
    assert is_finite([3e38]) and not is_finite([0, 1e300]) and not is_finite(np.nan)


def test_noise_explains_a_turn_of_noise_over_gap_and_any_turn_in_a_tie():
    def left_over(values, angle):
        cut, line = Cut(np.eye(2), np.array(values), 1e-3, range(1, 2)), np.array([np.cos(angle), np.sin(angle)])
        return np.abs(cut.unexplained(np.outer(line, line) - cut.projector(1), 1)).max()

    assert left_over([1, 0.5], 0.0019) == left_over([1, 1], 1.0) == 0
    assert left_over([1, 0.5], 0.003) == pytest.approx(0.001, rel=0.01)
