import math

import pytest
import torch

import fusedformer as ff


def inputs(dtype=torch.float32):
    return {"x": torch.randn(64).to(dtype).requires_grad_()}


def reference(x):
    return x.tanh()


def test_every_output_and_gradient_is_measured():
    def pair(x):
        return x.tanh(), x.sin()

    errors = ff.testing.measure_errors(pair, pair, inputs(torch.bfloat16))
    assert [error.name for error in errors] == ["output 0", "output 1", "grad x"]
    assert all(error.passed and error.error > 0 for error in errors)


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [(torch.float32, 1e-5, 4e-5), (torch.float16, 1e-3, 4e-3), (torch.bfloat16, 8e-3, 3e-2)],
)
def test_the_allowance_follows_the_dtype(dtype, passes, fails):
    ff.testing.assert_accurate(lambda x: x.tanh() + passes, reference, inputs(dtype))
    with pytest.raises(AssertionError, match="output 0 is off by"):
        ff.testing.assert_accurate(lambda x: x.tanh() + fails, reference, inputs(dtype))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.tanh() + 1e-3 * (x - x.detach()), "^grad x is off by"),
        (lambda x: x.tanh().masked_fill(x == x[3], math.nan), "output 0 is off by nan"),
        (lambda x: x.tanh().double(), "output 0 is torch.float64"),
        (lambda x: x.tanh()[None], r"output 0 is torch.float32 \[1, 64\]"),
        (lambda x: (x.tanh(), x), "expected"),
    ],
    ids=["gradient", "nan", "dtype", "shape", "count"],
)
def test_wrong_results_fail(wrong, message):
    with pytest.raises(AssertionError, match=message):
        ff.testing.assert_accurate(wrong, reference, inputs())


def test_a_reference_that_overflows_does_not_excuse_an_error():
    def overflows(x):
        return x * 60_000 / 60_000

    with pytest.raises(AssertionError, match="output 0 is off by"):
        ff.testing.assert_accurate(lambda x: x + 1, overflows, inputs(torch.float16))
