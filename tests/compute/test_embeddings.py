"""The check for NaN and infinity, which reads an embedding's values as integers."""

import math

import pytest
import torch

from tandem_compute.embeddings import check_finite, is_finite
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
# NumPy reduces in vectors, with a scalar tail.
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (131, 1), (100_003, 4_999)])
def test_one_bad_value_is_found_wherever_it_is(dtype, value, size, stride):
    for position in [*range(0, size, stride), size - 1]:
        rows = torch.ones(size, dtype=dtype)
        rows[position] = value
        with pytest.raises(ContractViolation, match="has 1 NaN or infinite"):
            check_finite(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_pattern_is_judged_as_torch_judges_it(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert is_finite(values[values.isfinite()])
    assert not any(is_finite(value) for value in values[~values.isfinite()].split(1))
