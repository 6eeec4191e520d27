"""fa3.integrations.diffusers against the default attention in float32. As a program it is a rank of a sharded model."""

import copy
import datetime
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import fa3
from fa3._attention.run import FORWARD
from fa3.integrations._diffusers.layers import attention_layers
from support import BF16, error, finish, reference, start_python

diffusers = pytest.importorskip("diffusers")
activate, deactivate = fa3.integrations.diffusers.activate, fa3.integrations.diffusers.deactivate
HEADS = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}


def text(length=12, width=32):
    return {"encoder_hidden_states": torch.randn(2, length, width)}


def present(length=12):
    return torch.arange(length) < torch.tensor([[length], [5]])


def flux():
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 8, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(in_channels=4, num_single_layers=1, **HEADS, **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 48, 4),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
    }
    return model, inputs | text() | {"img_ids": torch.randint(9, (48, 3)), "txt_ids": torch.zeros(12, 3)}


def wan():
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=32, ffn_dim=32, **HEADS)
    return model, {"hidden_states": torch.randn(2, 4, 3, 8, 8), "timestep": torch.tensor([3, 500])} | text()


def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": (8, 12, 12)}
    inputs = {"hidden_states": torch.randn(2, 48, 16), "timestep": torch.rand(2), "img_shapes": [(1, 6, 8)] * 2}
    model = diffusers.QwenImageTransformer2DModel(**HEADS, **sizes)
    return model, inputs | text() | {"encoder_hidden_states_mask": present()}


def sdxl():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(1, 2),
        cross_attention_dim=32,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    added = {"text_embeds": torch.randn(2, 8), "time_ids": torch.rand(2, 6)}
    inputs = {"sample": torch.randn(2, 4, 12, 12), "timestep": torch.tensor([3, 500]), "added_cond_kwargs": added}
    return model, inputs | text() | {"encoder_attention_mask": present()}


def vae(channels=64):
    return diffusers.AutoencoderKL(block_out_channels=(channels,)), {"sample": torch.randn(2, 3, 8, 8)}


def wan_vae():
    model = diffusers.AutoencoderKLWan(base_dim=16, dim_mult=[1, 1, 1, 2], num_res_blocks=1)
    return model, {"sample": torch.randn(1, 3, 1, 32, 32)}


def moved(value, model):
    if isinstance(value, dict):
        return {name: moved(each, model) for name, each in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(BF16).to(model.device, model.dtype) if value.is_floating_point() else value.to(model.device)


def three_models(make, device):
    """One set of weights, large enough for attention to matter: for fa3, in BF16, and in float32."""
    model, inputs = make()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "to_" in name:
            weight.data.normal_(0, 1.3 / weight[0].numel() ** 0.5)
    rounded = torch.nn.Module.to(model.eval(), device, BF16)
    return copy.deepcopy(rounded), rounded, copy.deepcopy(rounded).float(), inputs


def run(model, inputs):
    return model(**moved(inputs, model), return_dict=False)[0]


@pytest.fixture
def calls():
    with mock.patch.object(FORWARD, "execute", wraps=FORWARD.execute) as execute:
        yield execute


def errors_of_a_draw(make, device, layers, calls):
    """Of the output and of the gradients: fa3's error, and that of the default attention in BF16."""
    calls.reset_mock()
    *models, inputs = three_models(make, device)
    activate(models[0])
    outputs = [run(model, inputs) for model in models]
    assert calls.call_count == layers  # and so none for the other two models
    for out in outputs:
        out.float().square().mean().backward()
    gradients = [
        torch.cat([x.grad.flatten() for name, x in each.named_parameters() if "to_" in name and x.grad is not None])
        for each in models
    ]
    deactivate(models[0])
    assert torch.equal(run(models[0], inputs), outputs[1]) and calls.call_count == layers
    return [[error(each, exact.double()) for each in rounded] for *rounded, exact in (outputs, gradients)]


@pytest.mark.parametrize(("make", "layers"), [(flux, 3), (wan, 4), (qwen_image, 2), (sdxl, 8), (vae, 2), (wan_vae, 2)])
def test_results_and_gradients(device, make, layers, calls):
    """The other layers' rounding moves the ratio of one draw between 0.5 and 2, so four are averaged."""
    # cuDNN 9.19 gives NaN for the gradients of this Flux, and so no bound.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        errors = torch.tensor([errors_of_a_draw(make, device, layers, calls) for _ in range(4)])
    for ours, default in errors.mean(0):
        assert ours < 1.5 * default
    assert 1.5 * errors[..., 1].max() < 0.2


def result_and_gradient(layer, arguments):
    """Of a fixed random projection of the result, with respect to the weights."""
    weights = list(layer.parameters())
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(weights[0].dtype) if x.dtype == BF16 else x, arguments)
    out = torch.cat([x.flatten() for x in tree_leaves(layer(*args, **kwargs))])
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(BF16).to(out)
    return out, torch.cat([x.flatten() for x in torch.autograd.grad(out, weights, dout)])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", [flux, wan, qwen_image, sdxl, vae, wan_vae])
def test_each_layer_on_the_same_inputs(device, make, seed, calls):
    """With no other layer's rounding in between, the bound holds for every draw."""
    torch.manual_seed(seed)
    *models, inputs = three_models(make, device)
    given = {}
    for layer in attention_layers(models[1]):
        layer.register_forward_pre_hook(lambda layer, *arguments: given.update({layer: arguments}), with_kwargs=True)
    with torch.no_grad():
        run(models[1], inputs)
    activate(models[0])
    for layers in zip(*map(attention_layers, models), strict=True):
        results = [result_and_gradient(layer, given[layers[1]]) for layer in layers]
        for ours, default, exact in zip(*results, strict=True):
            assert error(ours, exact.double()) < 1.5 * error(default, exact.double()) < 0.02
    assert calls.call_count == len(given) > 0


@pytest.mark.parametrize("make", [qwen_image, sdxl])
@torch.no_grad()
def test_padding_is_not_seen(device, make):
    model, *_, inputs = three_models(make, device)
    activate(model)
    want = run(model, inputs)
    inputs["encoder_hidden_states"][1, 5:] += 3
    assert torch.equal(run(model, inputs), want)


@pytest.mark.parametrize("make", [wan, qwen_image, sdxl])
@torch.no_grad()
def test_eight_bits(device, make, calls):
    """FP8 has four bits fewer than BF16, but only attention is in FP8."""
    model, rounded, exact, inputs = three_models(make, device)
    activate(model)
    activate(model, fp8=True)
    want = run(exact, inputs).double()
    assert error(run(model, inputs), want) < min(8 * error(run(rounded, inputs), want), 0.15)
    assert calls.called and all(call.args[0].fp8 for call in calls.call_args_list)


@torch.no_grad()
def test_a_pipeline_keeps_its_autoencoder_in_16_bits(device, calls):
    parts = {"vae": three_models(wan_vae, device)[0]}
    parts["transformer"] = diffusers.WanTransformer3DModel(text_dim=32, ffn_dim=32, **HEADS).to(device, BF16)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(tokenizer=None, text_encoder=None, scheduler=scheduler, **parts)
    activate(pipeline, fp8=True)
    sizes = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1.0}
    frames = pipeline(prompt_embeds=torch.randn(1, 12, 32).to(device, BF16), output_type="pt", **sizes).frames
    assert frames.isfinite().all() and [call.args[0].fp8 for call in calls.call_args_list] == [True] * 4 + [False]


@pytest.mark.parametrize("make", [flux, sdxl])
@torch.no_grad()
def test_one_graph_under_torch_compile(device, make):
    model, *_, inputs = three_models(make, device)
    activate(model)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(run(compiled, inputs), run(model, inputs)) and "fa3.attention" in graphs[0].code


@torch.no_grad()
def test_a_processor_that_is_set_later(device, calls):
    model, *_, inputs = three_models(flux, device)
    activate(model)
    model.set_attn_processor(type(next(iter(model.attn_processors.values())))())
    run(model, inputs)
    assert calls.call_count == 3


@pytest.mark.parametrize("make", [flux, sdxl])
def test_a_copy_with_checkpointing(device, make, calls):
    model, *_, inputs = three_models(make, device)
    activate(model)
    twin = copy.deepcopy(model)
    deactivate(model)
    twin.enable_gradient_checkpointing()
    out = run(twin, inputs)
    layers = calls.call_count
    out.float().sum().backward()
    deactivate(twin)
    run(twin, inputs)
    assert calls.call_count == 2 * layers > 0


@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 64), (BF16, 544)])
@torch.no_grad()
def test_what_stays_with_pytorch_is_said(dtype, channels, calls):
    model, inputs = vae(channels)
    want = run(model.to(dtype), inputs)
    activate(model)
    with pytest.warns(UserWarning, match=f"fa3 leaves attention with {dtype} at head dim {channels} to PyTorch"):
        assert torch.equal(run(model, inputs), want) and not calls.called


@torch.no_grad()
def test_an_autoencoders_one_large_head(device, calls):
    model, inputs = vae(512)
    want = run(model.to(device), inputs).double()
    bound = 1.5 * error(run(model.to(BF16), inputs), want)
    activate(model)
    assert error(run(model, inputs), want) < bound and calls.called


def test_an_error_in_a_layer_leaves_sdpa_to_pytorch(calls):
    model, *_, inputs = three_models(sdxl, "cpu")
    activate(model)
    with pytest.raises(RuntimeError):
        run(model, inputs | text(width=7))
    calls.reset_mock()
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 64).to(BF16))
    assert not calls.called


def test_the_back_end_gives_the_lse(device):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    activate(flux()[0])
    q, k, v = torch.randn(3, 2, 12, 2, 64).to(device, BF16)
    mask = present().to(device)
    out, lse = dispatch_attention_fn(q, k, v, mask, backend="fa3", attention_kwargs={"return_lse": True})
    want, want_lse = reference(q, k, v, mask=mask[:, None, None])
    assert error(out, want) < 0.005 and error(lse, want_lse.mT) < 1e-4


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be a diffusers pipeline"):
        activate("flux")
    with pytest.raises(ValueError, match="model is a Linear with no attention layer"):
        activate(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        activate(vae()[0], fp8=8)


@pytest.mark.slow
def test_context_parallelism(tmp_path):
    options = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [start_python(__file__, rank, tmp_path / "store", **options) for rank in range(2)]
    assert all("checked" in finish(process)[0] for process in ranks)


def check_sharded(make, degree):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    torch.manual_seed(0)
    model, rounded, exact, inputs = three_models(make, "cpu")
    activate(model)
    model.enable_parallelism(config=diffusers.ContextParallelConfig(**{degree: 2}))
    with torch.no_grad():
        want = run(exact, inputs).double()
        assert error(run(model, inputs), want) < 1.5 * error(run(rounded, inputs), want)
    whole, own = torch.randn(4, 2, 40, 2, 64).to(BF16), slice(20 * dist.get_rank(), 20 * dist.get_rank() + 20)
    shards, leaves = whole[:3, :, own].clone().requires_grad_(), whole[:3].double().requires_grad_()
    dispatch_attention_fn(*shards, backend="fa3", parallel_config=model._parallel_config).backward(whole[3, :, own])
    reference(*leaves)[0].backward(whole[3].double())
    assert error(shards.grad, leaves.grad[:, :, own]) < 0.01


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(minutes=3), 2, int(sys.argv[1]))
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    for each in ((flux, "ring_degree"), (wan, "ulysses_degree"), (qwen_image, "ulysses_degree")):
        check_sharded(*each)
    with pytest.raises(NotImplementedError, match="diffusers' ring would use one shard's"):
        check_sharded(qwen_image, "ring_degree")
    dist.destroy_process_group()
    print("checked")
