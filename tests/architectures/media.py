"""Guesses the inputs other than text that a model needs. If a guess raises, the next is tried."""

import inspect

import torch

GRIDS, PATCHES = torch.tensor([[1, 4, 4], [1, 8, 12]]), 112


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def tokens(batch, length):
    return torch.randint(4, 24, (batch, length), generator=torch.Generator().manual_seed(length))


def field(model, *names, default):
    configs = [getattr(model.config, name, None) for name in ("vision_config", "audio_config", "encoder_config")]
    found = (getattr(config, name, None) for config in (*configs, model.config) for name in names)
    return next((value for value in found if value), default)


def pictures(model, batch):
    size, channels = field(model, "image_size", default=64), field(model, "num_channels", default=3)
    frames = [field(model, "num_frames", default=0)] if field(model, "num_frames", default=0) else []
    return noise(batch, *frames, channels, *([size] * 2 if isinstance(size, int) else size))


def patches(model):
    """Of the two images in GRIDS, in the shapes that towers take them."""
    side, frames = field(model, "patch_size", default=14), field(model, "temporal_patch_size", default=1)
    return noise(PATCHES, 3 * frames * side**2), noise(PATCHES, 3, side, side), noise(1, PATCHES, 3, side, side)


def _first_widths(model):
    layers = [x for x in model.modules() if isinstance(x, torch.nn.Linear | torch.nn.Conv1d)]
    return [layer.weight.shape[1] for layer in layers[:2]]


def _main_inputs(model, batch):
    bins = field(model, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    widths, steps = (
        list(dict.fromkeys([bins, *_first_widths(model), 128, 320])),
        field(model, "context_length", default=64),
    )
    lags = max(field(model, "lags_sequence", default=[0]))
    shapes = {
        "pixel_values": [pictures(model, batch).shape, (batch, 3, 256, 256), (batch, 2, 3, 64, 64)],
        "pixel_values_videos": [pictures(model, batch).shape],
        "input_values": [(batch, 8000), (batch, 1, 19200), (batch, field(model, "max_length", default=100), bins)],
        "input_features": [(batch, 100, width) for width in widths],
        "past_values": [(batch, steps, 1), (batch, steps + lags)],
        "flattened_patches": [(batch, 16, width + 2) for width in widths],
        "query_embeds": [(batch, 8, field(model, "hidden_size", default=64))],
        "latents": [shape for width in widths for shape in ((batch, 20, width), (batch, width, 20))],
    }
    shapes["pixel_values"] += [(batch, 1, *pictures(model, 1).shape[1:]), (batch, 36, 3 * 16**2)]
    shapes["input_features"] += [
        (batch, bins, 2 * field(model, "max_source_positions", default=50)),
        (batch, 1, 200, bins),
    ]
    return [{name: noise(*shape)} for name in shapes if takes(model, name) for shape in shapes[name]]


def _companions(model, main, batch):
    """What some models need beside their main input."""
    (values,) = main.values()
    side = torch.arange(6)
    known = {
        "input_features_mask": torch.ones(
            batch, max(values.shape[1:3]) if values.shape[-1] > 999 else values.shape[1]
        ).long(),
        "pixel_attention_mask": torch.arange(36) < torch.tensor([[36], [24]]),
        "spatial_shapes": torch.tensor([[6, 6], [4, 6]]),
        "pixel_position_ids": torch.cartesian_prod(side, side).expand(batch, -1, -1),
        "qformer_input_ids": tokens(batch, 7),
        "task_inputs": tokens(batch, 77),
        "is_longer": torch.zeros(batch, 1).bool(),
        "image_attention_mask": torch.ones(batch, 24, 1).bool(),
        "past_time_features": noise(*values.shape[:2], 0),
        "past_observed_mask": torch.ones_like(values),
    }
    return {name: value for name, value in known.items() if takes(model, name)}


def guesses(model, batch):
    yield {}
    for main in _main_inputs(model, batch):
        yield main
        if more := _companions(model, main, batch):
            yield main | more
