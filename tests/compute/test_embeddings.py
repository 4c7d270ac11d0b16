"""The check for NaN and infinity, which looks only at an embedding's extremes."""

import math

import pytest
import torch

from tandem_compute.embeddings import check_finite
from tandem_core.errors import ContractViolation

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@every_dtype
def test_the_largest_finite_values_pass_and_the_next_ones_do_not(dtype):
    rows = torch.tensor([torch.finfo(dtype).min, 0, torch.finfo(dtype).max], dtype=dtype)
    check_finite(rows)
    with pytest.raises(ContractViolation, match="has 2 NaN or infinite values"):
        check_finite(2 * rows)


@every_dtype
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
# torch reduces in vectors, with a scalar tail, and splits large tensors into parts.
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (131, 1), (100_003, 4_999)])
def test_one_bad_value_is_found_wherever_it_is(dtype, value, size, stride):
    for position in [*range(0, size, stride), size - 1]:
        rows = torch.ones(size, dtype=dtype)
        rows[position] = value
        with pytest.raises(ContractViolation, match="has 1 NaN or infinite"):
            check_finite(rows)
