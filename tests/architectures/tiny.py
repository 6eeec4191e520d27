"""Shrinks an architecture's default config, and builds a model whose attention weighs heavily on its output."""

import contextlib
import copy
import math
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_WEIGHTS = 120_000_000
_PART = r"(\w+_)?"
_LAYERS = rf"{_PART}(num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers|num_decoder_layers)|depth"
_BY_LAYER = r"per_layer_config|_layers$|_layer_(ids|indices|map)$|^out_(features|indices)$|stage_names"
# By the name of a config's field: its greatest value. The first pattern that matches counts.
_COUNTS = {
    rf"{_PART}(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|mlp_dim|d_inner)(_\w+)?": 64,
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|num_expert_group|topk_group|first_k_dense_replace|mamba_n_groups|n_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window|sliding_window_size|local_attention|attention_chunk_size": 6,
    r"mamba_chunk_size|chunk_size|mamba_d_state|ssm_state_size|num_queries": 16,
    r"encoder_hash_byte_group_vocab|entity_vocab_size|vocab_size_per_layer_input": 128,
    r"upsample_initial_channel|base_channels": 128,
}
_WIDTHS = {
    rf"{_PART}(num_key_value_heads|num_kv_heads|n_kv_heads|kv_n_heads)": 2,
    rf"{_PART}(num_attention_heads|attention_heads|num_heads|n_heads?|nhead)": 4,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    rf"{_PART}(head_dim|head_size|d_kv|kv_channels|d_head|lora_rank)|hidden_size_per_layer_input": 16,
    rf"{_PART}(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|projection_dim|emb_dim)": 64,
    r"dim|upsample_groups|codebook_dim": 64,
}
# For the fields that a default config leaves as None.
_MISSING = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": 64, "prediction_length": 4, "vocabulary_map": {}}
_MISSING |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_shared_experts": 1}
_MAMBA = {"mamba_d_head": "auto", "mamba_d_ssm": None}
_RESNET = {"backbone_config": {"model_type": "resnet", "depths": [1, 1, 1, 1], "hidden_sizes": [16, 16, 16, 16]}}
_EXCEPTIONS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "mistral4": {"head_dim": 16},
    **dict.fromkeys(("detr", "conditional_detr", "deformable_detr"), _RESNET),
    "esm": {"pad_token_id": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "patchtsmixer": {"self_attn": True},
    "sam3_lite_text_text_model": {"num_hidden_layers": 4},
    "xmod": {"default_language": "en_XX"},
}


def model_names():
    """By architecture, the first class that an auto mapping has: the base model, if there is one."""
    mappings = [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    found = {}
    for mapping in sorted(mappings, key=lambda name: (name != "MODEL_MAPPING_NAMES", "LM" not in name)):
        for architecture, names in getattr(modeling_auto, mapping).items():
            found.setdefault(architecture, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def _shrunk(fields, limits, layers):
    small = {}
    for name, value in fields.items():
        most = next((size for pattern, size in limits.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            value = _shrunk(value, limits, layers)
        elif type(value) is int and most is not None:
            value = min(value, most)
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers") and len(value) > layers:
            kinds = list({str(kind): kind for kind in value}.values())  # one layer of each kind, as far as they go
            value = (kinds * layers)[:layers] if len(kinds) < 5 else value[:layers]
        elif name == "image_size" and type(value) is int and type(fields.get("patch_size")) is int:
            value = min(value, 8 * fields["patch_size"])
        small[name] = value
    if "num_key_value_heads" in fields and fields["num_key_value_heads"] == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "qk_nope_head_dim" in small:  # fields that follow from others
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in small else {}
        small.pop("qk_head_dim", None)
    return small


def _completed(fields):
    """Also divides the rotary pairs among the axes of an image, for the families that do so."""
    done = {
        name: _completed(value) if isinstance(value, dict) else _MISSING.get(name) if value is None else value
        for name, value in fields.items()
    }
    if isinstance(rope := done.get("rope_parameters"), dict) and "rope_type" in rope and "hidden_size" in done:
        dim = done.get("head_dim") or done["hidden_size"] // done.get("num_attention_heads", 4)
        pairs = int(dim * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]
    # The config can work these out for fewer layers.
    return {name: x for name, x in done.items() if not (isinstance(x, list | dict) and re.search(_BY_LAYER, str(name)))}


def tiny_configs(architecture):
    """Ever larger ones, for the families whose sizes depend on each other."""
    try:
        default = transformers.AutoConfig.for_model(architecture)
    except Exception as error:
        raise RuntimeError(f"it has no default config: {error}") from error
    for layers, widths in ((2, _WIDTHS), (4, _WIDTHS), (999, _WIDTHS), (2, {})):
        fields = _shrunk(default.to_dict(), {_LAYERS: layers, **_COUNTS, **widths}, layers)
        for each in (fields, _completed(fields)):
            with contextlib.suppress(Exception):
                yield type(default).from_dict(copy.deepcopy(each | _EXCEPTIONS.get(architecture, {})))
    yield default


def build(kind, config, implementation):
    return kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()


def build_eager(kind, config):
    with torch.device("meta"):
        if (weights := sum(x.numel() for x in build(kind, config, "eager").parameters())) > MOST_WEIGHTS:
            raise MemoryError(f"{weights} weights")
    model = build(kind, config, "eager")
    if config.model_type == "dory":  # it normalises its weights, and divides its gains by their first values
        return model
    for name, weight in model.named_parameters():  # the defaults are so small that a wrong mask would hardly show
        if isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear) and weight.ndim == 2:
            is_query = re.search(r"\.(q|q_proj|query)\.", name) and "t5" in config.model_type  # T5 does not scale
            weight.data.normal_(0, (0.3 if is_query else 1) / math.sqrt(max(weight.shape[1], 1)))
        elif weight.is_floating_point() and weight.squeeze().ndim <= 1 and (weight.abs() < 0.2).all():
            weight.data.normal_(0, 0.1 if "bias" in name else 0.5)  # gates and layer scales start at or near zero
    return model
