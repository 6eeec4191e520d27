"""How the work of large heads is shared out: the stretches and ranks of the panels, and the merge of wide rows."""

import random

import pytest
import torch

import fa3
from large_heads import latent_batch, with_v_in_k
from paged import Batch
from support import BF16, FP8, TOLERANCE, compare, poisoned_like


def random_batch(seed):
    """Requests with about as many queries each, whose tiles are cut wherever a team's stretch ends."""
    pick = random.Random(seed)
    requests, queries = pick.choice([(1, 1), (2, 3), (3, 70), (5, 11), (37, 2), (70, 1), (150, 2)])
    longest = min(12000 // requests + 300, 3000)
    keys = [pick.choice([0, 1, 64, *pick.choices(range(longest), k=9)]) for _ in range(requests)]
    keys[seed % requests] = max(keys[seed % requests], 2500 * (requests > 30))  # or no cut would pay
    heads = pick.choice([(20, 1), (64, 1), (128, 1), (72, 3)])
    bound = {"max_seqlen_q": pick.choice([queries, queries, max(queries - 1, 1)])} if seed % 2 else {}
    lengths = [queries, *(pick.choice([queries] * 7 + [0, 1]) for _ in keys[1:])] if bound else queries
    dims, storage = pick.choice([((576, 512), BF16), ((576, 512), FP8), ((320, 296), BF16)])
    batch = Batch("cuda", lengths, keys, heads=heads, storage=storage, dims=dims, page_size=pick.choice([1, 64]))
    options = pick.choice([{}, {"causal": True}, {"causal": True}, {"window_size": (700, 0)}])
    return with_v_in_k(batch), options | bound | {"num_splits": pick.choice([0, 0, 2, 5])}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_stretches_cut_tiles_anywhere(seed):
    batch, options = random_batch(seed)
    out, _ = batch.check(**options)
    assert torch.equal(batch.run(**options)[0], out)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_ranks_give_every_tile_to_one_team(seed):
    """More tiles than teams. Costs tie, are exact grades or share them, and some requests have no keys or queries."""
    pick = random.Random(seed)
    requests, queries = [(7, 90), (25, 4), (33, 2), (67, 1), (132, 1), (133, 2), (265, 1), (520, 1)][seed % 8]
    longest = min(pick.choice([130, 512, 700, 2600]), 140000 // requests)
    keys = [longest, *(pick.choice([0, *pick.choices(range(longest), k=9)]) for _ in range(requests - 1))]
    bound = {"max_seqlen_q": queries} if seed // 8 % 2 else {}
    lengths = [queries, *(pick.choice([queries] * 12 + [0, 1]) for _ in keys[1:])] if bound else queries
    heads = pick.choice([(64, 1), (128, 1), (72, 3)] if requests < 200 else [(20, 1), (64, 1)])
    batch = Batch("cuda", lengths, keys, heads=heads, dims=(320, 296), page_size=pick.choice([1, 64]))
    with_v_in_k(batch).check(causal=True, **bound)


@pytest.mark.parametrize(("keys", "merges"), [(512, False), (513, True)])
def test_short_requests_need_no_merge(stand_in, keys, merges):
    latent_batch("cpu", 1, [keys, 9], 64).run()
    assert ["merge" in launch.program.title for launch in stand_in.launches] == [False, *[True] * merges]


@pytest.mark.parametrize(
    ("queries", "heads", "options", "team_size"),
    [
        (1, 64, {}, 1),
        (1, 128, {}, 2),
        (3, 128, {}, 6),
        ([2, 2, 2, 1], 128, {"max_seqlen_q": 2}, 4),
        ([2, 2, 2, 1], 16, {"max_seqlen_q": 2}, 1),
        ([1, 1, 1, 40], 128, {"max_seqlen_q": 40}, 0),
        (513, 16, {}, 0),
        (1, 128, {"num_splits": 1}, 0),
        (1, 128, {"batch_invariant": True}, 0),
    ],
    ids=str,
)
def test_even_batches_need_no_planner(stand_in, queries, heads, options, team_size):
    latent_batch("cpu", queries, [100] * 4, heads).run(**options)
    (launch,) = (x for x in stand_in.launches if x.program.shared_bytes)
    assert launch.params.get("team_size", 0) == team_size
    assert any("planner" in x.program.title for x in stand_in.launches) == (team_size == 0)


def test_stretches_clear_the_tokens_of_no_request(device):
    batch = latent_batch(device, [2, 2, 2], [900, 3, 200], 64)
    q = torch.cat([batch.q, batch.q[:3]])
    arguments = q, batch.k_cache, batch.v_cache, batch.table, batch.lengths
    options = {"cu_seqlens_q": batch.offsets, "max_seqlen_q": 2, "out": poisoned_like(q, 512), "return_lse": True}
    out, lse = fa3.forward_paged(*arguments, **options)
    compare((out[:6], lse[:, :6]), batch.reference(), TOLERANCE[BF16])
    assert not out[6:].any() and lse[:, 6:].isneginf().all()


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("most_parts", [2, 4, 7, 20, 40, 0])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_parts_whose_scores_are_all_far_below_zero(device, heads, most_parts, has_sinks):
    """A part that a merge lacks must count for nothing, not for a score of zero."""
    batch = latent_batch(device, 1, [8000], heads)
    batch.q[..., -1], batch.k_cache[..., -1], batch.k[..., -1] = -64, 64, 64
    sinks = {"sinks": torch.randn(heads, device=device) - 162} if has_sinks else {}
    batch.check(num_splits=most_parts, **sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [BF16, FP8])
@pytest.mark.parametrize("keys", [400, 1000, 1900, 6000, 14000])
def test_fixed_parts_have_the_same_bits_whoever_merges_them(storage, keys):
    """Alone, a request's parts go to several workers. Beside a far longer one, a single worker has them all."""
    batch = latent_batch("cuda", 1, [keys, 14000], storage=storage)
    q, caches = batch.q[:, None], (batch.k_cache, batch.v_cache)
    chosen = torch.tensor([0] + [1] * 400, device="cuda")
    alone, together = (
        fa3.forward_paged(q[each], *caches, batch.table[each], batch.lengths[each], batch_invariant=True)
        for each in (chosen[:1], chosen)
    )
    assert torch.equal(alone[0], together[0])
