"""Masks that have no bits: functions, FlexAttention's BlockMask and lists of blocks; and `flex_attention`."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import fa3
from gradients import check_gradients
from paged import Batch
from support import BF16, FP8, ROOT, all_paths, check, error, make_inputs, make_ragged, opcheck, run_python, scores_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
SHAPE = (2, 4, 333, 700)


def documents(device, tokens=700):
    """It has empty, full and partial blocks, which differ by batch and by head, and rows that see nothing."""
    document = (torch.arange(tokens) // torch.tensor([[260], [150]])).to(device)
    return lambda b, h, q, k: ((document[b, q] == document[b, k]) | ((h == 1) & (k % 3 == 0))) & (q != 7)


def dense(function, shape, device):
    places = torch.meshgrid(*(torch.arange(size, device=device) for size in shape), indexing="ij")
    return function(*places).expand(shape)


def inputs_of(device, dtype=BF16, shape=SHAPE, **sizes):
    return make_inputs(device, dtype, batch=shape[0], heads=shape[1], queries=shape[2], keys=shape[3], **sizes)


def in_form(form, function, shape, device):
    if form == "block mask":
        return flex.create_block_mask(function, *shape, device=device, BLOCK_SIZE=(64, 128))
    return fa3.pack_mask(function, shape=shape, device=device) if form == "packed" else function


all_forms = pytest.mark.parametrize("form", ["function", "packed", "block mask"])


@all_forms
@all_paths
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_output(device, form, dtype, fp8, dim):
    function = documents(device)
    inputs, given = inputs_of(device, dtype, kv_heads=2, dim=dim), in_form(form, function, SHAPE, device)
    check(*inputs, fp8=fp8, mask=dense(function, SHAPE, device), given_mask=given)


@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("option", ["causal", "deterministic", "precise_gradients"])
def test_gradients(device, dims, option):
    function, inputs = documents(device), inputs_of(device, kv_heads=2, dim=dims[0], data="biased")
    check_gradients(*inputs, mask=dense(function, SHAPE, device), given_mask=function, **{option: True})


@pytest.mark.parametrize("shape", [(2, 4, 1, 700), (2, 140, 40, 50)], ids=["decode", "short"])
def test_shapes_that_have_kernels_of_their_own(device, shape):
    function, inputs = documents(device), inputs_of(device, shape=shape)
    check(*inputs, mask=dense(function, shape, device), given_mask=function)
    check_gradients(*inputs, mask=dense(function, shape, device), given_mask=function)


def test_a_hook_and_a_mask_each_read_their_own_tensors_and_numbers(device):
    shared, bias, inputs = torch.arange(700, device=device) % 5, torch.randn(4, 700).to(device), inputs_of(device)
    for reach, gain in ((200, 0.5), (90, 0.25), (400, 0.75)):

        def function(b, h, q, k, reach=reach):
            return ((q - k).abs() < reach) & (shared[k] > 0)

        def hook(score, b, h, q, k, gain=gain):
            return score + gain * bias[h, k] * shared[k]

        check(*inputs, score_mod=hook, mask=dense(function, SHAPE, device), given_mask=function)


@pytest.mark.parametrize("bounds", [(None, None), (333, 700)], ids=str)
def test_a_ragged_batch(device, bounds):
    function, arguments = documents(device), make_ragged(device, BF16, [333, 90], [500, 700], heads=4, kv_heads=2)
    options = {"mask": dense(function, SHAPE, device), "given_mask": function}
    options |= {"max_seqlen_q": bounds[0], "max_seqlen_k": bounds[1]}
    check(*arguments, **options)
    check_gradients(*arguments, **options)


@pytest.mark.gpu
def test_wrong_bounds_change_no_result():
    function, arguments = documents("cuda"), make_ragged("cuda", BF16, [333, 90], [500, 700], heads=4, kv_heads=2)
    check(*arguments, mask=dense(function, SHAPE, "cuda"), given_mask=function, max_seqlen_q=130, max_seqlen_k=140)


@pytest.mark.parametrize("storage", [BF16, FP8], ids=str)
def test_a_paged_batch(device, storage):
    function, batch = documents(device), Batch(device, [333, 2], [500, 700], storage=storage, heads=(4, 2))
    batch.check(mask=dense(function, SHAPE, device), given_mask=function)


@pytest.mark.gpu
def test_the_summary_is_that_of_the_boolean_mask():
    function, shape = documents("cuda", 1024), (2, 4, 512, 1024)
    summarized, packed = fa3.pack_mask(function, shape=shape), fa3.pack_mask(dense(function, shape, "cuda"))
    assert torch.equal(summarized._cells[:, :, :-1, :-1], packed._cells) and len(packed._cells.unique()) > 3


@pytest.mark.gpu
def test_empty_blocks_are_not_read_in_either_pass():
    inputs = inputs_of("cuda", shape=(1, 2, 333, 700))
    for tensor in inputs[1:]:
        tensor[:, 256:512] = torch.nan
    leaves = [x.requires_grad_() for x in inputs]
    out = fa3.forward(*leaves, mask=lambda b, h, q, k: k // 256 != 1)
    assert out.isfinite().all() and torch.autograd.grad(out, leaves, out.detach())[0].isfinite().all()


def test_a_block_mask_asks_its_function_only_about_partial_blocks(device):
    def lists(*blocks):
        return torch.tensor([[[1, 1]]]).int().to(device), torch.tensor([[[[each, 0] for each in blocks]]]).int().to(
            device
        )

    mask = flex.BlockMask.from_kv_blocks(*lists(0, 1), *lists(1, 0), mask_mod=lambda b, h, q, k: k % 2 == 0)
    shape = (2, 4, 256, 256)
    wanted = dense(lambda b, h, q, k: (q // 128 != k // 128) | (k % 2 == 0), shape, device)
    check(*inputs_of(device, shape=shape), mask=wanted, given_mask=mask)


@pytest.mark.parametrize("block_size", [(64, 64), (128, 128), (64, 256), (192, 64)], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_lists_of_blocks(device, block_size, dim):
    blocks = [-(-length // size) for length, size in zip(SHAPE[2:], block_size, strict=True)]
    indices = torch.randint(-1, blocks[1] + 2, (1, 4, blocks[0], 3)).to(device)
    named = indices.clamp(max=blocks[1] - 1)[0]
    mask = dense(
        lambda b, h, q, k: (named[h, q // block_size[0]] == k[..., None] // block_size[1]).any(-1), SHAPE, device
    )
    options = {"mask": mask, "given_mask": fa3.pack_blocks(indices, SHAPE[2:], block_size=block_size)}
    check(*inputs_of(device, kv_heads=2, dim=dim), **options)
    check_gradients(*inputs_of(device, kv_heads=2, dim=dim), **options)


@pytest.mark.gpu
def test_a_graph_follows_new_lists_and_a_functions_tensors():
    inputs, indices, graph = inputs_of("cuda"), torch.zeros(1, 1, 3, 2).int().cuda(), torch.cuda.CUDAGraph()
    reach = torch.tensor(9).cuda()

    def run():
        masks = fa3.pack_blocks(indices, SHAPE[2:]), lambda b, h, q, k: k < reach
        return [fa3.forward(*inputs, mask=mask) for mask in masks]

    with torch.cuda.graph(graph):
        captured = run()
    for value in (1, 4):
        indices[..., 1], reach[()] = value, 150 * value
        graph.replay()
        assert all(map(torch.equal, captured, run()))


def test_memory_is_that_of_the_summary():
    mask = fa3.pack_mask(lambda b, h, q, k: q >= k, shape=(1, 1, 2**17, 2**17), device="cpu")
    assert mask._bits is None and mask._cells.numel() < 2**22 and mask.shape == (1, 1, 2**17, 2**17)


@pytest.mark.parametrize("join", [flex.and_masks, flex.or_masks])
@pytest.mark.parametrize("grouped", [False, True])
def test_flex_attention_gives_pytorchs_results(device, join, grouped):
    q, k, v = (x.transpose(1, 2) for x in inputs_of(device, kv_heads=2 if grouped else 4, dim=64))
    k, v, slopes = k[:1], v[:1], torch.rand(4, device=device) / 50
    blocks = flex.create_block_mask(join(documents(device), lambda b, h, i, j: i >= j), *SHAPE, device=device)
    options = {"score_mod": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(), "block_mask": blocks, "scale": 0.1}
    options |= {"enable_gqa": grouped, "return_aux": flex.AuxRequest(lse=True)}
    out, aux = fa3.integrations.flex_attention(q, k, v, **options)
    want, want_aux = flex.flex_attention(q.float(), *(x.float().expand(2, -1, -1, -1) for x in (k, v)), **options)
    assert error(out, want.double()) < 0.005 and torch.allclose(aux.lse, want_aux.lse, atol=1e-3)
    assert aux.max_scores is None


def test_flex_attention_without_options_has_gradients(device):
    inputs = [x.requires_grad_() for x in inputs_of(device, dim=64)]
    out, lse = fa3.integrations.flex_attention(*(x.transpose(1, 2) for x in inputs), return_lse=True)
    want = fa3.forward(*inputs, return_lse=True)
    assert torch.equal(out.transpose(1, 2), want[0]) and torch.equal(lse, want[1])
    for got, wanted in zip(*(torch.autograd.grad(each.sum(), inputs) for each in (out, want[0])), strict=True):
        assert error(got, wanted.double()) < 0.005


@pytest.mark.slow
@all_forms
def test_under_torch_compile(device, form):
    function = flex.and_masks(documents(device), flex.noop_mask)
    inputs, mask = inputs_of(device), in_form(form, function, SHAPE, device)

    def attend(q, k, v):
        return fa3.forward(q, k, v, mask=mask)

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs))


@pytest.mark.slow
def test_packing_under_torch_compile(device):
    def attend(q, k, v, indices):
        masks = fa3.pack_blocks(indices, SHAPE[2:]), fa3.pack_mask(lambda b, h, i, j: i > j, shape=SHAPE, device=device)
        return torch.stack([fa3.forward(q, k, v, mask=mask) for mask in masks])

    arguments = *inputs_of(device), torch.randint(6, (2, 1, 3, 2)).to(device)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments), attend(*arguments))


def test_the_operators_pass_pytorchs_checks(device):
    shape, function = (2, 4, 20, 30), documents(device)
    opcheck(lambda: fa3.forward(*inputs_of(device, shape=shape), mask=in_form("packed", function, shape, device)))


@pytest.mark.slow
def test_the_video_example(device):
    frames = 100 if device == "cuda" else 2
    printed, _ = run_python(ROOT / "examples" / "sparse_video.py", "--device", device, "--frames", frames)
    assert printed.startswith(f"{1024 * frames} tokens") and float(printed.split(": ")[1].split("%")[0]) < 5


def test_flex_attention_gives_each_rows_largest_score(device):
    inputs, function = inputs_of(device, dim=64), documents(device)
    options = {"block_mask": function, "return_aux": flex.AuxRequest(max_scores=True)}
    _, aux = fa3.integrations.flex_attention(*(x.transpose(1, 2) for x in inputs), **options)
    want = scores_of(*inputs[:2], mask=dense(function, SHAPE, device)).amax(3)
    assert aux.lse is None and torch.allclose(aux.max_scores.double(), want, atol=1e-4)


def attend_with(mask):
    return fa3.forward(*inputs_of("cpu", shape=(2, 4, 20, 30)), mask=mask)


def flex_with(heads, **options):
    q, k = (torch.zeros(1, count, 4, 8, dtype=BF16) for count in (2, heads))
    return fa3.integrations.flex_attention(q, k, k, **options)


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda: attend_with(lambda b, h, q, k: q - k), TypeError, "mask returns torch.int32"),
        (lambda: attend_with(lambda b, h, q, k: None), TypeError, "mask must return a boolean"),
        (lambda: attend_with(lambda q, k: q > k), NotImplementedError, "mask could not be traced"),
        (lambda: attend_with(lambda b, h, q, k: q > k and k > 0), NotImplementedError, "mask uses a traced value"),
        (
            lambda: attend_with(in_form("block mask", flex.noop_mask, (1, 1, 20, 31), "cpu")),
            ValueError,
            "mask has shape",
        ),
        (lambda: attend_with(in_form("packed", flex.noop_mask, (1, 1, 1, 30), "cpu")), ValueError, "mask has shape"),
        (
            lambda: attend_with(flex.create_block_mask(flex.noop_mask, 1, 1, 20, 30, "cpu", 32)),
            ValueError,
            "multiple of 64",
        ),
        (lambda: fa3.pack_mask(flex.noop_mask, device="cpu"), TypeError, "shape must be 4 integers"),
        (lambda: fa3.pack_mask(flex.noop_mask, shape=(9, 9, 2**30, 2**30), device="cpu"), ValueError, r"over 2\^31"),
        (lambda: fa3.pack_mask(torch.ones(2, 2).bool(), shape=SHAPE), TypeError, "only for a mask that is a function"),
        (lambda: fa3.pack_blocks(torch.zeros(1, 1, 2, 1), (256, 256)), TypeError, "indices has dtype"),
        (lambda: fa3.pack_blocks(torch.zeros(1, 1, 3, 1).int(), (256, 256)), ValueError, "indices has lists of shape"),
        (lambda: fa3.pack_blocks(torch.zeros(1, 1, 2, 1).int(), (256, -1)), ValueError, "lengths is"),
        (lambda: flex_with(1), ValueError, "needs enable_gqa=True"),
        (lambda: flex_with(2, return_lse=True, return_aux=flex.AuxRequest()), ValueError, "cannot both be given"),
    ],
)
def test_bad_arguments(work, kind, message):
    with pytest.raises(kind, match=message):
        work()
