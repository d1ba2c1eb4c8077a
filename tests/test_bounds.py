import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkcode import bounds


def every_bound(m, k, d, delta):
    of = {name: bounds.constants(name, k) for name in ("kmeans", "nmf", "sparse")}
    return [
        bounds.compact_codebook(m, k, delta),
        bounds.general(m, k, delta, *of["kmeans"]),
        bounds.general(m, k, delta, *of["nmf"]),
        bounds.finite_dimensional(m, k, d, delta, *of["kmeans"]),
        bounds.finite_dimensional(m, k, d, delta, *of["sparse"]),
        bounds.kmeans(m, k, delta),
        bounds.pca(m, k, delta),
        bounds.empirical_bernstein(m, 0.01, delta, 1),
    ]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((10**4, 4, 16), "1.75051 .885886 1.20537 .682817 .230704 .349750 .0522387 .00357703"),
        ((10**6, 16, 64), "2.72738 .359227 .932424 .273558 .0743895 .125214 .00922387 .000280228"),
    ],
)
def test_reference_values_to_six_digits(sizes, expected):
    found = [float(f"{gap:.6g}") for gap in every_bound(*sizes, 0.05)]
    assert found == list(map(float, expected.split()))


def test_constants():
    assert bounds.constants("pca", 9) == (1, 1)
    assert bounds.constants("sparse", 9, p=2) == (3, 1)
    assert bounds.constants("sparse", 9, p=math.inf, code_radius=2) == (18, 1)
    assert bounds.constants("sparse", 9, code_radius=0.1) == (1, 1)


@given(st.integers(2, 10**9), st.integers(1, 999), st.floats(1e-9, 0.9), st.floats(1, 50))
def test_more_rows_or_more_risk_give_smaller_gaps(m, k, delta, tau):
    gaps = every_bound(m, k, 7, delta)
    for easier in (every_bound(2 * m, k, 7, delta), every_bound(m, k, 7, 1.1 * delta)):
        assert all(less < more for less, more in zip(easier, gaps, strict=True))
    saved = bounds.general(m, k, delta, tau, 1) - bounds.general_refined(m, k, delta, tau, 1)
    assert saved == pytest.approx((14 * k - 5.0132565 * k - 8) * tau / m**0.5)


@given(st.floats(1e-4, 1), st.integers(1, 100))
def test_rows_needed_is_the_least_that_does(epsilon, k):
    m = bounds.rows_needed(bounds.kmeans, epsilon, k=k, delta=0.05)
    assert m == pytest.approx(((k * 7.5198848 + 4.8954937) / epsilon) ** 2, rel=1e-7, abs=2)
    assert bounds.kmeans(m, k, 0.05) < epsilon <= bounds.kmeans(m - 1, k, 0.05)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bounds.kmeans(0, 2, 0.05),
        lambda: bounds.pca(10, 2, 5),
        lambda: bounds.general(10, 2, 0.05, tau=0.5, b=1),
        lambda: bounds.compact_codebook(10, 2, 0.05, c=0.5),
        lambda: bounds.empirical_bernstein(1, 0.1, 0.05, 1),
        lambda: bounds.rows_needed(bounds.pca, 0, k=2, delta=0.05),
    ],
)
def test_arguments_outside_a_theorem_are_refused(call):
    with pytest.raises(ValueError, match=r"must be|No number of rows"):
        call()
