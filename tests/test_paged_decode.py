"""The decode kernel's ways of sharing out work: crews of two warps, many workers, and running beside a prefill."""

import pytest
import torch

from paged import Batch
from support import BF16, E5M2, FP8, FP16

pytestmark = pytest.mark.gpu

FEW_TILES, MANY_TILES = [2500, 0, 1, 77], [3000, *(index * 37 % 300 for index in range(250))]
both_spreads = pytest.mark.parametrize("keys", [FEW_TILES, MANY_TILES], ids=["few", "many"])
both_caches = pytest.mark.parametrize("storage", [BF16, FP8], ids=["bf16", "fp8"])


@both_spreads
@both_caches
@pytest.mark.parametrize("dims", [(128, 128), (37, 51)], ids=str)
@pytest.mark.parametrize(("queries", "group"), [(1, 17), (8, 4), (3, 7)])
def test_17_to_32_rows(keys, storage, dims, queries, group):
    Batch("cuda", queries, keys, storage=storage, dims=dims, heads=(2 * group, 2), data="biased").check(causal=True)


@both_spreads
@pytest.mark.parametrize(("dtype", "storage", "dim"), [(FP16, E5M2, 256), (FP8, FP8, 128)], ids=str)
def test_17_to_32_rows_in_other_dtypes(keys, dtype, storage, dim):
    batch = Batch("cuda", 6, keys, dtype=dtype, storage=storage, dims=(dim, dim), page_size=3, data="spiky")
    batch.check(causal=True, v_descale=torch.rand(len(keys), 2).cuda() + 0.2)


@both_spreads
@pytest.mark.parametrize("rows", [4, 32])
def test_a_ragged_speculative_step_with_every_feature(keys, rows):
    queries = [(index * 5 + 8) % (rows // 4 + 1) for index in range(len(keys))]
    batch, mask = Batch("cuda", queries, keys, storage=FP8), torch.rand(len(keys), 1, rows // 4, max(keys)) < 0.7
    features = {"window_size": (700, 0), "softcap": 9.0, "sinks": torch.randn(8).cuda(), "mask": mask.cuda()}
    batch.check(max_seqlen_q=rows // 4, **features)


@both_spreads
def test_a_wrong_bound_of_32_rows_changes_no_result(keys):
    Batch("cuda", [100, *[8] * (len(keys) - 1)], keys).check(causal=True, max_seqlen_q=8)


@both_caches
@pytest.mark.parametrize("chunk", [5, 700])
def test_decodes_beside_a_prefill_give_the_same_bits_each_time(storage, chunk):
    """Which workers start late differs from call to call. A large chunk also leaves decoding fewer of them."""
    batch = Batch("cuda", [*[1] * 20, chunk, *[2] * 20], [*range(1000, 3050, 50)], storage=storage, heads=(16, 4))
    first = batch.check(causal=True)
    assert all(all(map(torch.equal, first, batch.run(causal=True))) for _ in range(30))
