"""Features together."""

import pytest

from combinations import SEEDS, random_call, run_bad_offsets
from support import BF16, check, make_ragged, run_under_memcheck


@pytest.mark.parametrize("seed", SEEDS)
def test_random_features_match_float64(device, seed):
    arguments, options = random_call(seed, device)
    check(*arguments, **options)


@pytest.mark.gpu
def test_bad_offsets_leave_the_gpu_usable():
    run_bad_offsets("cuda")
    check(*make_ragged("cuda", BF16, [100, 300]), causal=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("combinations.py")
