"""fa3.compat.flash_attn: flash-attn 2's interface, against float64."""

import itertools
import math

import pytest
import torch

import fa3
from fa3.compat import flash_attn
from fa3.compat.flash_attn import bert_padding, flash_attn_interface
from gradients import gradients_of
from support import BF16, TOLERANCE, compare, error, make_inputs, make_ragged, offsets_of, reference, run_python
from test_compat import spelled

_OPTIONS = "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0"
_TAIL = f"dropout_p=0.0 {_OPTIONS} alibi_slopes=None deterministic=False return_attn_probs=False"
_SIZES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_PASS = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
SIGNATURES = {
    "flash_attn_func": f"q k v {_TAIL}",
    "flash_attn_kvpacked_func": f"q kv {_TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {_TAIL}",
    "flash_attn_varlen_func": f"q k v {_SIZES} {_TAIL} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {_SIZES} {_TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {_TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    f"cache_batch_idx=None cache_leftpad=None block_table=None {_OPTIONS} rotary_interleaved=True alibi_slopes=None "
    "num_splits=0 return_softmax_lse=False",
    "_flash_attn_forward": f"q k v {_PASS} return_softmax",
    "_flash_attn_backward": f"dout q k v out softmax_lse dq dk dv {_PASS} deterministic rng_state=None",
    "_flash_attn_varlen_forward": f"q k v {_SIZES} dropout_p softmax_scale causal window_size_left=-1 "
    "window_size_right=-1 softcap=0.0 alibi_slopes=None return_softmax=False block_table=None leftpad_k=None "
    "seqused_k=None zero_tensors=False",
    "_flash_attn_varlen_backward": f"dout q k v out softmax_lse dq dk dv {_SIZES} {_PASS} deterministic rng_state=None "
    "zero_tensors=False",
}
patterns = pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (20, 5), "softcap": 9.0}], ids=str)


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_order_and_defaults_are_those_of_release_2_8(name):
    assert spelled(getattr(flash_attn_interface, name)) == SIGNATURES[name]


def with_alibi(q, k, v, slopes, **options):
    """`slopes` is (batch, heads)."""

    def bias(score, batch, head, query, key):
        return score - slopes[batch, head] * (query + k.shape[1] - q.shape[1] - key).abs()

    return reference(q, k, v, score_mod=bias, **options)


@patterns
@pytest.mark.parametrize(("queries", "keys", "shape"), [(90, 90, (4,)), (40, 150, (2, 4)), (150, 40, (2, 4))])
def test_alibi_with_gradients(device, queries, keys, shape, options):
    inputs = make_inputs(device, batch=2, queries=queries, keys=keys, heads=4, kv_heads=2, data="biased")
    slopes, dout = 0.3 * torch.rand(shape, device=device), torch.randn_like(inputs[0])

    def ours(q, k, v, sinks=None):
        return flash_attn.flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)[:2]

    def plain(q, k, v, sinks=None):
        return with_alibi(q, k, v, slopes.expand(2, 4), dtype=q.dtype, **options)

    compare(ours(*inputs), plain(*(x.double() for x in inputs)), TOLERANCE[BF16], (2e-3, 1e-5), options.get("softcap"))
    rounded, exact = (gradients_of(plain, inputs, None, dout, None, dtype) for dtype in (BF16, torch.float64))
    for found, theirs, want in zip(gradients_of(ours, inputs, None, dout, None), rounded, exact, strict=True):
        assert error(found, want) < 2 * error(theirs, want)


@patterns
@pytest.mark.parametrize("form", ["ragged", "block_table", "padded keys", "cache"])
def test_alibi_aligns_to_each_sequences_end(device, form, options):
    q_lengths, k_lengths = [5] * 3 if form == "cache" else [1, 70, 9], [100, 70, 5]
    q, k, v, *offsets = make_ragged(device, BF16, q_lengths, k_lengths, heads=4, kv_heads=2)
    slopes, lengths = 0.3 * torch.rand(3, 4, device=device), offsets[1].diff()
    rows = [torch.nn.utils.rnn.pad_sequence(x.split(k_lengths), True, math.nan) for x in (k, v)]
    shifted = [torch.nn.functional.pad(x, (0, 0, 0, 0, 12, 0), value=math.nan) for x in rows]
    leftpad, given = torch.full_like(lengths, 12), {"alibi_slopes": slopes, **options}
    if form == "ragged":
        out = flash_attn.flash_attn_varlen_func(q, k, v, *offsets, 70, 100, **given)
    elif form == "block_table":
        table = torch.arange(15, dtype=torch.int32, device=device).view(3, 5)
        pages = [x.view(15, 20, 2, -1) for x in rows]
        out = flash_attn.flash_attn_varlen_func(q, *pages, *offsets, 70, 100, block_table=table, **given)
    elif form == "padded keys":
        sizes = (offsets[0], offsets_of([112] * 3, device), 70, 112)
        rest = (0.0, None, "causal" in options, *options.get("window_size", (-1, -1)), options.get("softcap", 0.0))
        arguments = (q, *(x.flatten(0, 1) for x in shifted), *sizes, *rest, slopes)
        out = flash_attn_interface._flash_attn_varlen_forward(*arguments, leftpad_k=leftpad, seqused_k=lengths + 12)[0]
    else:
        new = [torch.stack([part[-5:] for part in x.split(k_lengths)]) for x in (k, v)]
        given.update(cache_seqlens=lengths + 7, cache_leftpad=leftpad)
        out = flash_attn.flash_attn_with_kvcache(q.view(3, 5, 4, -1), *shifted, *new, **given).flatten(0, 1)
    sequences = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), slopes, strict=True)
    want = torch.cat([with_alibi(*(x[None] for x in each), **options)[0][0] for each in sequences])
    assert error(out, want) < TOLERANCE[BF16]


def test_the_fourth_argument_is_dropout(device):
    q, k, v = make_inputs(device)
    assert torch.equal(
        flash_attn.flash_attn_func(q, k, v, 0.0, 0.1, True), fa3.forward(q, k, v, softmax_scale=0.1, causal=True)
    )
    torch.manual_seed(1)
    want = fa3.forward(q, k, v, dropout_p=0.3)
    torch.manual_seed(1)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, 0.3), want)


@pytest.mark.parametrize(("ragged", "name"), list(itertools.product([False, True], ["qkv", "kv"])))
def test_packed_forms(device, ragged, name):
    qkv = torch.randn(*([100] if ragged else [2, 50]), 3, 2, 64, device=device).to(BF16).requires_grad_()
    offsets, kind = offsets_of([30, 70], device), "flash_attn_varlen" if ragged else "flash_attn"
    sizes, rest = (offsets, offsets, 70, 70) * ragged, (0.0, 0.2, True, (9, 0), 5.0, torch.rand(2, device=device), True)
    want = getattr(flash_attn, f"{kind}_func")(*qkv.unbind(-3), *sizes, *rest)
    leading = (qkv, *sizes[1:3]) if name == "qkv" else (qkv[..., 0, :, :], qkv[..., 1:, :, :], *sizes)
    out = getattr(flash_attn, f"{kind}_{name}packed_func")(*leading, *rest)
    assert torch.equal(out, want) and torch.equal(*(torch.autograd.grad(x.square().sum(), qkv)[0] for x in (out, want)))


@pytest.mark.parametrize("ragged", [False, True])
def test_the_passes_share_their_dropout_through_rng_state(device, ragged):
    q, k, v, *offsets = make_ragged(device, BF16, [30, 70]) if ragged else make_inputs(device, batch=2, queries=50)
    kind, sizes = ("flash_attn_varlen", (*offsets, 70, 70)) if ragged else ("flash_attn", ())
    leaves, dout, slopes = (
        [x.clone().requires_grad_() for x in (q, k, v)],
        torch.randn_like(q),
        torch.rand(2).to(device),
    )
    torch.manual_seed(1)
    want = getattr(flash_attn, f"{kind}_func")(*leaves, *sizes, 0.3, None, True, (-1, -1), 0.0, slopes, True)
    torch.manual_seed(1)
    rest, gradients = (*sizes, 0.3, None, True, -1, -1, 0.0, slopes), [torch.empty_like(x) for x in (q, k, v)]
    out, lse, _, state = getattr(flash_attn_interface, f"_{kind}_forward")(q, k, v, *rest, False)
    backward = getattr(flash_attn_interface, f"_{kind}_backward")
    backward(dout, q, k, v, out, lse, *gradients, *rest, True, state)
    assert torch.equal(out, want) and all(map(torch.equal, gradients, torch.autograd.grad(want, leaves, dout)))
    with pytest.raises(ValueError, match="rng_state is None"):
        backward(dout, q, k, v, out, lse, *gradients, *rest, True)


def test_one_graph_under_torch_compile(device):
    q, k, v, *offsets = make_ragged(device, BF16, [30, 70], [50, 70])
    slopes = torch.rand(2, device=device)

    def attend(q):
        return flash_attn.flash_attn_varlen_func(q, k, v, *offsets, 70, 70, causal=True, alibi_slopes=slopes)

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), attend(q))


def test_padding_helpers():
    states, used = torch.arange(1.0, 9.0).view(2, 4, 1).requires_grad_(), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(states, used)
    assert (tokens.flatten().tolist(), offsets.tolist(), longest, lengths.tolist()) == ([2, 3, 5], [0, 2, 3], 2, [2, 1])
    assert offsets.dtype == lengths.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, states * used[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), states)[0][..., 0], used.float())
    _, _, offsets, longest, lengths = bert_padding.unpad_input(states, used, torch.tensor([[0, 0, 0, 1], [0, 1, 0, 0]]))
    assert (offsets.tolist(), longest, lengths.tolist()) == ([0, 3, 5], 3, [2, 1])
    found = bert_padding.unpad_input_for_concatenated_sequences(states, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (found[1].tolist(), found[2].tolist(), found[3]) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_bad_arguments():
    q, k, v, *offsets = make_ragged("cpu", BF16, [4, 6])
    for options, kind, message in (
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes has shape \(3,\), but must be \(2,\) or \(2, 2\)"),
        ({"alibi_slopes": [1.0, 2.0]}, TypeError, "alibi_slopes must be a torch"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p must be at least 0 and less than 1"),
        ({"dropout_p": 0.1, "block_table": offsets[0]}, NotImplementedError, "no dropout with a block_table"),
    ):
        with pytest.raises(kind, match=message):
            flash_attn.flash_attn_varlen_func(q, k, v, *offsets, 6, 6, **options)
    with pytest.raises(ValueError, match=r"kv has shape \(10, 2, 128\), but must be \(batch, seq, 2, heads, dim\)"):
        flash_attn.flash_attn_kvpacked_func(q, k)
    with pytest.raises(ValueError, match="attention_mask has shape"):
        bert_padding.unpad_input(q, torch.ones(10, 3))


ALIASED = """
import importlib.metadata, importlib.util, sys, fa3, pytest
assert not {"flash_attn", "flash_attn_interface", "transformers", "diffusers"} & set(sys.modules)
sys.modules["flash_attn_interface"] = sys
with pytest.raises(RuntimeError, match="flash_attn_interface has been imported already"):
    fa3.compat.install_as_flash_attn()
del sys.modules["flash_attn_interface"]
assert "flash_attn" not in sys.modules
for _ in range(2):
    fa3.compat.install_as_flash_attn()

import flash_attn.bert_padding, flash_attn_interface
from flash_attn.flash_attn_interface import _flash_attn_varlen_forward, flash_attn_func
from flash_attn_3.flash_attn_interface import _flash_attn_backward
assert flash_attn_func is fa3.compat.flash_attn.flash_attn_func and flash_attn_interface is fa3.compat
assert importlib.util.find_spec("flash_attn") and importlib.metadata.version("flash-attn") == flash_attn.__version__
assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]
with pytest.raises(ImportError):
    import flash_attn.ops

from diffusers.models import attention_dispatch
assert attention_dispatch._CAN_USE_FLASH_ATTN and attention_dispatch._CAN_USE_FLASH_ATTN_3
import torch, transformers, transformers.modeling_flash_attention_utils as theirs
q, k, v = torch.randn(3, 2, 20, 2, 64).bfloat16()
for name in ("flash", "flash_varlen"):
    torch.testing.assert_close(attention_dispatch.dispatch_attention_fn(q, k, v, backend=name), fa3.forward(q, k, v))
transformers.utils.import_utils.is_torch_cuda_available = lambda: True  # or it would not look for flash-attn
present = torch.arange(20) >= torch.tensor([[0], [6]])
want = fa3.forward(q, k, v, causal=True, mask=present[:, None, None])
out = theirs._flash_attention_forward(q, k, v, present, 20, True, attn_implementation="flash_attention_2")
torch.testing.assert_close(out[present], want[present])
"""


@pytest.mark.slow
def test_code_that_imports_flash_attn_gets_fa3():
    run_python("-c", ALIASED, HF_HUB_OFFLINE=1)
