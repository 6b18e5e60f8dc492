import pytest
import torch

from fusedformer.kernels import column_sums as kernel
from fusedformer.ops.support.matmuls import cast_and_stack, column_sums
from tests.helpers import names, randn


@pytest.mark.parametrize(("rows", "launch_count"), [(0, 1), (1, 1), (33, 1), (513, 1), (1100, 2)])
def test_column_sums_of_matrices_of_any_sizes_and_dtypes(launches, monkeypatch, rows, launch_count):
    monkeypatch.setattr(kernel, "_MOST_ROWS_IN_SERIES", 1024)
    matrices = [randn(3, 1), randn(rows, 40, dtype=torch.bfloat16), randn(5, 70)[:, ::2]]
    matrices = [matrix.detach() for matrix in matrices]
    expected = [matrix.double().sum(0).float() for matrix in matrices]
    torch.testing.assert_close(column_sums(matrices, torch.float32), expected)
    assert names(launches) == ["column_sums"] * launch_count


def test_casting_and_stacking_is_exact_and_keeps_a_transposed_layout(launches):
    shapes = (70, 60), (1, 60), (60, 3), (1,), (9, 4)
    first, second, third, one, last = (randn(*shape, trainable=False) for shape in shapes)
    stacks = cast_and_stack([first, second, third.T, one, last.T], [3, 1, 1], torch.bfloat16)
    expected = [torch.cat([first, second, third.T]), one, last.T]
    torch.testing.assert_close(stacks, [x.bfloat16() for x in expected], rtol=0, atol=0)
    assert stacks[-1].T.is_contiguous()
    assert names(launches) == ["cast_together"]
