"""fa3.sampling."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fa3 import sampling
from support import BF16, FP16, opcheck


def random_probs(shape, device, sharpness=3.0, dtype=torch.float32):
    return (sharpness * torch.randn(shape)).softmax(-1).to(device, dtype)


def filtered(row, top_k=0, top_p=1.0, min_p=0.0, filter_apply_order="top_k_first"):
    """By the definition, in float64."""
    row = row.double().cpu()
    values, inverse, counts = row.unique(return_inverse=True, return_counts=True)

    def above(amounts):
        return torch.cat([amounts.flip(0).cumsum(0).flip(0)[1:], amounts.new_zeros(1)])

    masses = (values * counts).where(above(counts) < (top_k if top_k > 0 else math.inf), 0)
    share = float(torch.tensor(top_p, dtype=torch.float32))
    whole = values * counts if filter_apply_order == "joint" else masses
    kept = (masses > 0) & ((share >= 1) | (above(masses) < share * whole.sum()) | (values == values[-1]))
    kept &= values >= (min_p * values[-1]).float()
    row = row.where(kept[inverse], 0)
    return row / row.sum().clamp(min=1e-300)


def assert_follows(tokens, distribution):
    """A chi-squared test at five standard deviations, over groups of tokens with about equal chances."""
    tokens, distribution = tokens.long().cpu(), distribution.double().cpu()
    assert (tokens >= 0).all() and (distribution[tokens] > 0).all()
    order = distribution.argsort(descending=True, stable=True)
    before = distribution[order].cumsum(0) - distribution[order]
    groups = torch.empty_like(order).scatter_(0, order, (before * 40).long().clamp(0, 39))
    expected = len(tokens) * groups.bincount(distribution, 40)
    found, used = groups[tokens].bincount(minlength=40), expected > 0
    statistic, freedom = float(((found - expected).square() / expected)[used].sum()), max(int(used.sum()) - 1, 1)
    assert (statistic / freedom) ** (1 / 3) < 1 - 2 / (9 * freedom) + 5 * math.sqrt(2 / (9 * freedom))


def test_the_statistical_test_can_fail():
    row = random_probs(100, "cpu", 1.0)
    with pytest.raises(AssertionError):
        assert_follows(torch.multinomial(row**1.1, 20000, replacement=True), row)


def vocabularies(small, *large):
    """The CPU path does not depend on the size."""
    on_gpu = (pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (small, *large))
    return pytest.mark.parametrize(("device", "vocabulary"), [("cpu", small), *on_gpu])


FILTERS = {
    "plain": (sampling.sampling_from_probs, {}),
    "top_k": (sampling.top_k_sampling_from_probs, {"top_k": 30}),
    "top_p": (sampling.top_p_sampling_from_probs, {"top_p": 0.7}),
    "both": (sampling.top_k_top_p_sampling_from_probs, {"top_k": 50, "top_p": 0.8}),
    "joint": (sampling.top_k_top_p_sampling_from_probs, {"top_k": 30, "top_p": 0.5, "filter_apply_order": "joint"}),
    "min_p": (sampling.min_p_sampling_from_probs, {"min_p": 0.02}),
    "all": (sampling.top_k_top_p_sampling_from_probs, {"top_k": 500, "top_p": 0.9, "min_p": 0.1}),
}


@pytest.mark.parametrize("name", FILTERS)
@vocabularies(100, 50257, 262144)
def test_draws_follow_the_filtered_distribution(device, name, vocabulary):
    (draw, options), row = FILTERS[name], random_probs(vocabulary, device, 1.5)
    row[torch.rand(vocabulary) < 0.3] = 0
    tokens = draw(row.expand(20000, -1), **options)
    assert tokens.dtype == torch.int32
    assert_follows(tokens, filtered(row, **options))


@pytest.mark.parametrize("name", FILTERS)
@vocabularies(100, 128256, 262144)
def test_seeded_draws_from_logits_follow_it_too(device, name, vocabulary):
    """With one seed and many positions, and the other way round. Each row has its own temperature."""
    options, logits = FILTERS[name][1], (1.5 * torch.randn(vocabulary) + 40).to(device)
    logits[torch.rand(vocabulary) < 0.3] = -math.inf
    temperatures, rows = (0.6, 0.0, 1.3), torch.arange(30000, device=device)
    settings = options | {"temperature": torch.tensor(temperatures, device=device)[rows % 3]}
    for seed, position in ((rows[7], rows.int()), (rows - 2**62, None)):
        tokens = sampling.top_k_top_p_sampling_from_logits(
            logits.expand(len(rows), -1), seed=seed, position=position, **settings
        )
        assert (tokens[1::3] == logits.argmax()).all()
        for first in (0, 2):
            assert_follows(tokens[first::3], filtered((logits.double() / temperatures[first]).softmax(0), **options))


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 33, 4097, 16385, 50257, 151936]),
    st.sampled_from([0.0, 0.01, 2.0, 8.0]),
    st.sampled_from([torch.float32, BF16, FP16]),
    st.sampled_from(["top_k_first", "joint"]),
    st.integers(0, 2**16),
)
def test_a_seeded_token_is_kept_by_the_filters_whatever_its_batch(device, vocabulary, sharpness, dtype, order, seed):
    torch.manual_seed(seed)
    probs = random_probs((5, vocabulary + 3), device, sharpness, dtype)[:, 1:-2]
    filters = {
        "top_k": (vocabulary ** (1.1 * torch.rand(5))).int(),
        "top_p": torch.rand(5),
        "min_p": torch.rand(5) ** 8,
    }
    settings = filters | {"seed": torch.randint(2**40, (5,)), "position": torch.arange(5)}

    def draw(probs, rows):
        own = {name: each[rows].to(device) for name, each in settings.items()}
        return sampling.top_k_top_p_sampling_from_probs(probs, **own, filter_apply_order=order)

    for row, token in enumerate(draw(probs, slice(5)).tolist()):
        own = {name: each[row].item() for name, each in filters.items()}
        kept = filtered(probs[row], **own, filter_apply_order=order)
        assert token in (kept.nonzero()[:, 0].tolist() or [-1])
        assert draw(probs[row : row + 1].clone(), [row]).item() == token


def test_logits_at_their_limits(device):
    nan, inf = math.nan, math.inf
    rows = [[-inf, nan, -inf], [nan, -3e38, -inf], [1, inf, 3e30], [-1e4, -2e4, -9e3], [-inf, -0.0, 0.0]]
    logits = torch.nn.functional.pad(torch.tensor(rows, device=device), (0, 20000), value=-inf)
    assert sampling.top_k_top_p_sampling_from_logits(logits, temperature=0).tolist() == [-1, 1, 1, 2, 1]
    for temperature in (1e-30, 1.0):
        assert sampling.top_k_top_p_sampling_from_logits(logits[:4], temperature=temperature).tolist() == [-1, 1, 1, 2]


def test_the_first_seeded_number_is_the_same_on_every_device(device):
    probs, seeds = torch.ones(8, 16, device=device), torch.arange(-4, 4, device=device)
    tokens = sampling.top_k_top_p_sampling_from_probs(probs, 0, 1.0, seed=seeds, position=seeds.flip(0))
    assert tokens.tolist() == [7, 3, 8, 6, 8, 15, 7, 4]


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("vocabulary", [7, 70001])
def test_extreme_random_numbers_draw_no_token_of_probability_zero(device, uniform, vocabulary, monkeypatch):
    probs = random_probs((16, vocabulary), device, 20.0) * (torch.rand(16, vocabulary, device=device) < 0.3)
    probs[:, [0, -1]], probs[:, 3] = 0, 1e-20
    monkeypatch.setattr(
        "fa3.sampling._calls._uniforms", lambda *_: torch.full((16,), uniform, dtype=torch.float64).to(device)
    )
    for draw, options in FILTERS.values():
        for row, token in zip(probs, draw(probs, **options).tolist(), strict=True):
            assert token >= 0 and filtered(row, **options)[token] > 0


def assert_renormalised(got, probs, **settings):
    assert (got.shape, got.dtype) == (probs.shape, probs.dtype)
    for index, row in enumerate(probs):
        own = {name: each[index].item() if torch.is_tensor(each) else each for name, each in settings.items()}
        torch.testing.assert_close(
            got[index].cpu(),
            filtered(row, **own).to(got.dtype),
            atol=1e-37 if got.dtype != FP16 else 6e-8,
            rtol=torch.finfo(got.dtype).eps,
        )


@settings(max_examples=40)
@given(
    st.sampled_from([1, 2, 33, 1000, 4097, 50257]),
    st.integers(1, 5),
    st.sampled_from([0.0, 0.01, 2.0, 8.0]),
    st.sampled_from([torch.float32, BF16, FP16]),
    st.integers(0, 2**16),
)
def test_renormalising(device, vocabulary, batch, sharpness, dtype, seed):
    torch.manual_seed(seed)
    probs = random_probs((batch, vocabulary + 3), device, sharpness, dtype)[:, 1:-2]
    top_k = (vocabulary ** (1.1 * torch.rand(batch))).to(device, torch.int64 if seed % 2 else torch.int32)
    top_p = torch.rand(batch, device=device)
    assert_renormalised(sampling.top_k_renorm_probs(probs, top_k), probs, top_k=top_k)
    assert_renormalised(sampling.top_p_renorm_probs(probs, top_p), probs, top_p=top_p)


@pytest.mark.parametrize(("batch", "vocabulary"), [(1, 128256), (3, 262144), (1, 1000003)])
def test_large_vocabularies(device, batch, vocabulary):
    probs = random_probs((batch, vocabulary), device)
    assert_renormalised(sampling.top_k_renorm_probs(probs, 1000), probs, top_k=1000)
    assert_renormalised(sampling.top_p_renorm_probs(probs, 0.99), probs, top_p=0.99)
    assert torch.equal(sampling.top_k_sampling_from_probs(probs, 1).long(), probs.argmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(("vocabulary", "skipped"), [(7, 0), (50257, 0), (128256, 0), (128256, 1), (300001, 0)])
def test_every_part_of_a_row_can_be_drawn(device, dtype, vocabulary, skipped):
    """Rows that are aligned and rows that are not, and tokens beyond those that shared memory holds."""
    tokens = sorted({0, 1, 3, vocabulary // 2, vocabulary // 2 + 1, vocabulary - 2, vocabulary - 1})
    row = torch.zeros(skipped + vocabulary, dtype=dtype, device=device)[skipped:]
    row[tokens] = 1
    drawn = sampling.top_p_sampling_from_probs(row.expand(100, -1), 0.99)
    assert drawn.unique().tolist() == tokens


def test_ties_limits_and_the_order_of_the_filters(device):
    probs = torch.tensor([[0.125, 0.5, 0.0, 0.125, 0.25]], device=device)

    def kept(*filters, **more):
        return sampling.top_k_top_p_sampling_from_probs(probs.expand(500, -1), *filters, **more).unique().tolist()

    assert kept(3, 1.0) == kept(0, 0.8) == kept(-1, 1.0) == kept(2**70, 1) == [0, 1, 3, 4]
    assert kept(0, 0.0) == kept(0, 0.5) == kept(1, 1.0) == [1]
    assert kept(0, 0.75) == kept(2, 0.7) == kept(0, 0.6) == [1, 4]
    assert kept(2, 0.6) == [1]  # top-p sees 2/3 and 1/3
    assert kept(2, 0.6, filter_apply_order="joint") == kept(0, 1.0, min_p=0.5) == kept(0, 0.6, min_p=0.4) == [1, 4]
    assert kept(1, 0.9, filter_apply_order="joint") == kept(0, 1.0, min_p=1) == [1]


def test_rows_that_are_no_distributions(device):
    nan, inf = math.nan, math.inf
    rows = [[0, 0, 0], [nan] * 3, [-1, -inf, 1e-42], [nan, 3, -2], [1, inf, 0], [0, 0, 3e38]]
    probs = torch.nn.functional.pad(torch.tensor(rows, device=device), (0, 20000))
    for draw, options in FILTERS.values():
        assert draw(probs, **options).tolist() == [-1, -1, -1, 1, 1, 2]
    for result in (sampling.top_k_renorm_probs(probs, 1), sampling.top_p_renorm_probs(probs, 0.9)):
        assert result.nonzero().tolist() == [[3, 1], [4, 1], [5, 2]] and result.sum() == 3
    assert sampling.sampling_from_probs(probs[:0]).shape == (0,)


def test_seeds_and_generators(device):
    probs = random_probs((64, 1000), device, 1.0)
    generator = torch.Generator(device).manual_seed(5)
    first, second = (sampling.top_p_sampling_from_probs(probs, 0.9, generator=generator) for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(sampling.top_p_sampling_from_probs(probs.T.contiguous().T, 0.9), first)
    assert not torch.equal(first, second)


def chain_inputs(device, batch, drafted, vocabulary, dtype=torch.float32):
    """Every request has the same distributions, and its own draft."""
    target = random_probs((drafted + 1, vocabulary), device, 1.0)
    draft = target[:-1] * torch.randn_like(target[:-1]).exp()
    draft[:, 0], target[:, 1] = 0, 0
    draft, target = ((x / x.sum(1, keepdim=True)).to(dtype) for x in (draft, target))
    tokens = torch.multinomial(draft.float(), batch, replacement=True).T
    return draft.expand(batch, -1, -1), tokens, target.expand(batch, -1, -1)


@vocabularies(30, 50257)
def test_speculative_output_follows_the_target(device, vocabulary):
    draft, tokens, target = chain_inputs(device, 40000, 3, vocabulary)
    out = sampling.chain_speculative_sampling(draft, tokens, target)
    counts = (out >= 0).sum(1, keepdim=True)
    positions = torch.arange(4, device=device)
    assert torch.equal(out >= 0, positions < counts) and counts.min() == 1 and counts.max() == 4
    assert ((out[:, :3] == tokens) | (positions[:3] >= counts - 1)).all()
    for position in range(4):
        assert_follows(out[:, position][out[:, position] >= 0], target[0, position])
    rate = float(torch.minimum(draft[0, 0], target[0, 0]).sum())
    assert abs(float((counts > 1).float().mean()) - rate) < 5 * math.sqrt(0.25 / len(out))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_ends_of_a_chain(device, dtype):
    drafted, bonus = torch.arange(40, device=device) % 7, torch.tensor([9], device=device)
    target = torch.eye(10, device=device, dtype=dtype)[torch.cat([drafted, bonus])].repeat(6, 1, 1)
    draft, tokens = target[:, :-1].clone(), drafted.int().repeat(6, 1)
    tokens[1, 35], tokens[2, 0], tokens[3, 2] = -1, 10, 8  # the last has no chance in either, and leaves no surplus
    target[4, 1], target[5, 1] = target[4, 1].roll(1), math.nan
    whole = [*drafted.tolist(), 9]
    expected = [whole, whole[:36], whole[:1], whole[:3], [0, 2], [0]]
    out = sampling.chain_speculative_sampling(draft, tokens, target)
    assert out.tolist() == [row + [-1] * (41 - len(row)) for row in expected]
    assert sampling.chain_speculative_sampling(draft[:, :0], tokens[:, :0], target[:, :1]).tolist() == [[0]] * 6
    assert sampling.chain_speculative_sampling(draft[:0], tokens[:0], target[:0]).shape == (0, 41)


def step(probs, top_k, chain):
    tokens = sampling.top_k_top_p_sampling_from_probs(probs, top_k, 0.9)
    return tokens, sampling.top_k_renorm_probs(probs, 5), sampling.chain_speculative_sampling(*chain)


def step_inputs(device, batch=32):
    return (
        random_probs((batch, 500), device, 1.0),
        torch.full((batch,), 20, device=device),
        chain_inputs(device, batch, 2, 500),
    )


def test_one_graph_under_torch_compile(device):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor")
    for batch in (32, 40):
        inputs = step_inputs(device, batch)
        first, second = compiled(*inputs), compiled(*inputs)
        assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False, True, False]
        assert (sampling.top_k_renorm_probs(inputs[0], 20).gather(1, first[0].long()[:, None]) > 0).all()


def test_opcheck(device):
    probs, top_k, chain = step_inputs(device)
    opcheck(lambda: sampling.top_k_top_p_sampling_from_probs(probs, top_k, 0.5))
    opcheck(lambda: sampling.top_k_top_p_sampling_from_logits(probs, 5, 0.5, temperature=0.7, min_p=0.1, seed=top_k))
    opcheck(lambda: sampling.top_k_renorm_probs(probs, 3))
    opcheck(lambda: sampling.chain_speculative_sampling(*chain))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh_and_reads_its_settings():
    probs, top_k, chain = step_inputs("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(probs, top_k, chain)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(probs, top_k, chain)
    graph.replay()
    first = [x.clone() for x in results]
    graph.replay()
    assert [torch.equal(*pair) for pair in zip(first, results, strict=True)] == [False, True, False]
    top_k.fill_(1)
    graph.replay()
    assert torch.equal(results[0].long(), probs.argmax(1))


PROBS = torch.full((2, 4), 0.25)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((PROBS[0], 1, 1.0), ValueError, r"probs has shape \(4,\), but must be \(batch, vocabulary\)"),
        ((PROBS[:, :0], 1, 1.0), ValueError, "with 1 to 16777216 tokens"),
        ((PROBS.double(), 1, 1.0), TypeError, "probs has dtype torch.float64"),
        ((PROBS, 1.5, 1.0), TypeError, "top_k must be an integer or a tensor, got float"),
        ((PROBS, -2, 1.0), ValueError, "top_k is -2"),
        ((PROBS, 1, 1.5), ValueError, r"top_p is 1\.5, but must be from 0 to 1"),
        ((PROBS, 1, math.nan), ValueError, "top_p must be finite"),
        ((PROBS, 1, torch.tensor([0.5, -1])), ValueError, r"top_p\[1\] is -1"),
        ((PROBS, torch.ones(2), 1.0), TypeError, "top_k has dtype torch.float32"),
        ((PROBS, 1, torch.ones(3)), ValueError, r"top_p has shape \(3,\)"),
        ((PROBS.clone().requires_grad_(), 1, 1.0), NotImplementedError, "probs requires a gradient"),
    ],
)
def test_bad_filters(arguments, kind, message):
    with pytest.raises(kind, match=message):
        sampling.top_k_top_p_sampling_from_probs(*arguments)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"logits": PROBS.long()}, TypeError, "logits has dtype torch.int64"),
        ({"logits": PROBS.clone().requires_grad_(), "seed": torch.tensor(1)}, NotImplementedError, "logits requires"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": None}, TypeError, "temperature must be a float or a tensor"),
        ({"temperature": torch.tensor([1, math.nan])}, ValueError, r"temperature\[1\] is nan"),
        ({"min_p": 2}, ValueError, "min_p is 2"),
        ({"filter_apply_order": "top_p_first"}, ValueError, "filter_apply_order is 'top_p_first'"),
        ({"seed": 3}, TypeError, "seed must be a torch.Tensor, got int"),
        ({"seed": torch.ones(2)}, TypeError, "seed has dtype torch.float32"),
        ({"position": torch.tensor(1)}, ValueError, "position is given"),
        ({"seed": torch.tensor(1), "generator": torch.Generator()}, ValueError, "generator is given together"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        sampling.top_k_top_p_sampling_from_logits(**{"logits": PROBS} | options)


def test_bad_chains_and_generators():
    draft, tokens, target = chain_inputs("cpu", 2, 3, 10)
    with pytest.raises(ValueError, match=r"target_probs has shape \(2, 3, 10\), but must be \(2, 4, 10\)"):
        sampling.chain_speculative_sampling(draft, tokens, draft)
    with pytest.raises(TypeError, match=r"draft_token_ids has dtype torch\.float32"):
        sampling.chain_speculative_sampling(draft, tokens.float(), target)
    with pytest.raises(TypeError, match=r"generator must be a torch\.Generator or None, got int"):
        sampling.sampling_from_probs(PROBS, generator=3)
