"""What has been released keeps working. As a program it adds today's signatures to data/signatures.json."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import fa3
from fa3.__main__ import _make_parser

RELEASED = Path(__file__).parent / "data" / "signatures.json"
MODULES = (fa3, fa3.compat, fa3.distributed, fa3.sampling, fa3.integrations)
MODULES += (fa3.integrations.torch, fa3.integrations.transformers, fa3.integrations.diffusers)
MODULES += (fa3.integrations.vllm, fa3.integrations.sglang)
MODULES += (fa3.compat.flash_attn, fa3.compat.flash_attn.flash_attn_interface, fa3.compat.flash_attn.bert_padding)


def public_functions():
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
    return {name: each for name, each in found.items() if inspect.isfunction(each)}


def parameters(function):
    """By position, and then the others."""
    found = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return [[str(each) for each in found if (each.kind == each.KEYWORD_ONLY) == named] for named in (False, True)]


@pytest.mark.parametrize(("name", "released"), json.loads(RELEASED.read_text()).items())
def test_a_signature_gains_only_optional_arguments(name, released):
    positional, named = parameters(public_functions()[name])
    assert positional[: len(released[0])] == released[0] and set(named) >= set(released[1])
    assert all("=" in each for each in {*positional, *named} - {*released[0], *released[1]})


def test_every_public_function_is_recorded():
    assert set(public_functions()) == set(json.loads(RELEASED.read_text()))


def test_released_flags():
    features = "varlen window_size softcap sinks mask paged backward deterministic sampling segment_gemm"
    flags = "--dtype bf16 fp16 fp8 --head-dim 64 192/128 --mask none --cache-dtype e5m2 --fp8 --fast-softmax --jobs 2"
    options = _make_parser().parse_args(f"precompile {flags} --features {features}".split())
    assert (options.head_dim, options.features, options.jobs) == ([(64, 64), (192, 128)], features.split(), 2)
    assert _make_parser().parse_args(["doctor"]).command == "doctor"


def test_a_program_written_against_release_0_1(device):
    """Do not edit it to make it pass. Q is zero and key j has the value j, so each result is a mean of indices."""

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def first_channel(out):
        return out[..., 0, 0].flatten().tolist()

    q = torch.zeros(1, 4, 2, 64, dtype=torch.bfloat16, device=device)
    v = torch.arange(4.0, device=device).view(1, 4, 1, 1).expand(1, 4, 1, 64).bfloat16()
    out, lse = fa3.forward(q=q, k=v, v=v, causal=True, softmax_scale=None, softcap=0, return_lse=True)
    assert first_channel(out) == [0, 0.5, 1, 1.5] and out.is_contiguous() and lse.shape == (1, 2, 4)
    assert fa3.forward(q, v, v, window_size=[1, 0], out=out) is out and first_channel(out) == [0, 0.5, 1.5, 2.5]
    mask = fa3.pack_mask(torch.arange(4, device=device) % 2 == 1)
    assert isinstance(mask, fa3.PackedMask) and (mask.shape, mask.device) == ((4,), q.device)
    assert first_channel(fa3.forward(q, v, v, mask=mask, sinks=torch.zeros(2, device=device) - 99)) == [2] * 4
    hooked = fa3.forward(q, v, v, score_mod=lambda s, b, h, i, j: torch.where(i == j, s, -torch.inf))
    assert first_channel(hooked) == [0, 1, 2, 3]

    narrow = v.to(torch.float8_e4m3fn)
    transposed = fa3.transpose_v(narrow)
    assert isinstance(transposed, fa3.TransposedV) and (transposed.shape, transposed.dtype) == (v.shape, narrow.dtype)
    assert first_channel(fa3.forward(q.to(narrow.dtype), narrow, transposed, v_descale=2.0)) == [3] * 4
    assert first_channel(fa3.forward(q, v, v, fp8=True, fast_softmax=True)) == pytest.approx([1.5] * 4, abs=0.06)

    offsets = integers(0, 1, 4)
    assert first_channel(fa3.forward_varlen(q[0], v[0], v[0], offsets, offsets, max_seqlen_q=3)) == [0, 2, 2, 2]
    caches, table = torch.zeros(2, 2, 2, 1, 64, dtype=torch.bfloat16, device=device), integers(1, 0)[None]
    assert fa3.append_kv(v, v, *caches, table, integers(0)) is None
    assert first_channel(fa3.forward_paged(q[:, :1], *caches, table, integers(3), num_splits=1)) == [1]
    halves = [fa3.forward(q, v[:, keys], v[:, keys], return_lse=True) for keys in (slice(2), slice(2, 4))]
    assert first_channel(fa3.merge_states(*zip(*halves, strict=True))[0]) == [1.5] * 4

    leaf = v.clone().requires_grad_()
    fa3.compat.flash_attn_func(q, v, leaf, None, False, deterministic=True).sum().backward()
    assert first_channel(leaf.grad) == [2] * 4
    assert fa3.sampling.top_k_sampling_from_probs(v[:, :, 0, 0], 1).tolist() == [3]
    assert fa3.segment_gemm(v[0, :, 0], torch.ones_like(v[0]).mT.contiguous(), offsets)[:, 0].tolist() == [
        0,
        64,
        128,
        192,
    ]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(parameters(each))}" for name, each in public_functions().items())
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
