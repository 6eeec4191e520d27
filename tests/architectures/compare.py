"""One architecture's verdicts. Models run in float32, and only attention's inputs are rounded, to FP16."""

import contextlib
import warnings
from unittest import mock

import torch
import transformers

import fa3
from fa3.integrations._transformers.attention import attention
from fa3.integrations._transformers.loading import warn_if_unused

from . import inputs, tiny

TOLERANCE = 0.01  # FP16 leaves about 0.001, and a wrong mask 0.05 or more
MATCHES, REFUSED, UNTRIED, WARNED = "matches", "refused", "not tried", "warns that fa3 is not used"
MIXES = "mixes documents outside attention"
MIXES_AND_WARNS = f"{MIXES}, and warns"
DIFFERS, CRASHES, UNUSED = "DIFFERS", "CRASHES", "UNUSED"
FAULTS = (DIFFERS, CRASHES, UNUSED, MIXES)


def _distance(found, want):
    kept = want.isfinite() & (want.abs() < 1e30)
    return float((found - want)[kept].norm() / want[kept].norm()) if found.shape == want.shape else float("inf")


def _failure(error):
    return REFUSED if inputs.is_refusal(error) else CRASHES, f"{type(error).__name__}: {error}"[:200]


@contextlib.contextmanager
def _rounding_inputs():
    def rounded(module, query, key, value, *rest, **options):
        out, _ = attention(module, query.half(), key.half(), value.half(), *rest, **options)
        return out.float(), None

    counted = mock.Mock(side_effect=rounded)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, fa3=counted):
        yield counted


def _changing_eager(change):
    def get_interface(_, name, eager):
        def changed(module, query, key, value, attention_mask, *rest, **options):
            return eager(module, *change(query, key, value, attention_mask), *rest, **options)

        return changed

    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


def _rounded(q, k, v, mask):
    """Some models, with no softmax scale or many layers, magnify rounding beyond the tolerance."""
    return q.half().float(), k.half().float(), v.half().float(), mask


def _documents_apart(q, k, v, mask):
    """Recurrent layers, convolutions and compressed keys carry one document into the next, whatever the mask."""
    documents = torch.arange(4).repeat_interleave(torch.tensor([*inputs.DOCUMENTS, 4]))[: q.shape[2]]
    same = torch.nn.functional.pad(documents[:, None] == documents, (0, k.shape[2] - q.shape[2]), value=True)
    mask = torch.zeros(1, 1, 1, 1) if mask is None else mask
    return q, k, v, mask.where(same, torch.finfo(mask.dtype).min)


def _results(model, ways):
    found = {}
    for way in ways:
        with contextlib.suppress(Exception):
            if (numbers := way(model)).isfinite().any() and 0 < numbers.nan_to_num().abs().max() < 1e5:
                found[way] = numbers
    return found


def _eager_model(kind, configs):
    reasons = []
    for config in configs:
        try:
            model = tiny.build_eager(kind, config)
            if wanted := _results(model, inputs.PLAIN_WAYS):
                return model, config, wanted
            inputs.unpadded(model)
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {error}")
    raise RuntimeError(next(iter(reasons), "its output is zero or not finite"))


def _verdict(way, ours, eager, want):
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            found = way(ours)
    except Exception as error:
        return _failure(error)
    if (distance := _distance(found, want)) < TOLERANCE:
        return MATCHES, f"{distance:.4f}"
    plain = way(eager)
    with _changing_eager(_rounded):
        if distance < 3 * _distance(way(eager), plain) < 10 * TOLERANCE:
            return MATCHES, f"{distance:.4f}"
    with contextlib.suppress(Exception):
        if way is inputs.unpadded and _distance(found, inputs.with_a_mask_of_ones(eager)) < TOLERANCE:
            return MATCHES, "but only with a mask of ones: without one, eager attention sees the future"
        with _changing_eager(_documents_apart):
            if way in inputs.PACKED_WAYS and _distance(found, way(eager)) < TOLERANCE:
                is_said = any("carry one into the next" in str(each.message) for each in said)
                return MIXES_AND_WARNS if is_said else MIXES, f"{distance:.4f}"
    return DIFFERS, f"{distance:.4f}"


def _load_verdict(kind, config):
    """If fa3 refuses the model, or warns that it will not be used at all."""
    with warnings.catch_warnings(record=True) as said, torch.device("meta"):
        warnings.simplefilter("always")
        try:
            warn_if_unused(tiny.build(kind, config, "fa3"))
        except Exception as error:
            return _failure(error) if "fa3" in str(error) else None
    told = [str(each.message) for each in said if "none runs fa3" in str(each.message)]
    return (WARNED, told[0]) if told else None


def _verdicts(architecture, calls):
    try:
        kind, configs = getattr(transformers, tiny.model_names()[architecture]), list(tiny.tiny_configs(architecture))
        if (verdict := _load_verdict(kind, configs[0])) and (verdict[0] != WARNED or _load_verdict(kind, configs[-1])):
            return {"load": verdict}
        eager, config, wanted = _eager_model(kind, configs)
    except Exception as error:
        return {"load": (UNTRIED, str(error)[:200])}
    ours = tiny.build(kind, config, "fa3")
    ours.load_state_dict(eager.state_dict())
    for name, buffer in eager.named_buffers():  # some are random, and not saved
        ours.get_buffer(name).copy_(buffer)
    for want in _results(eager, [inputs.alone]).values():
        wanted |= dict.fromkeys(_results(eager, inputs.PACKED_WAYS), want)
    verdicts = {way.__name__: _verdict(way, ours, eager, want) for way, want in wanted.items()}
    if calls.called or any(verdict != MATCHES for verdict, _ in verdicts.values()):
        return verdicts
    with mock.patch.object(transformers.AttentionInterface, "get_interface") as asked:
        _results(eager, wanted)
    return {"load": (UNUSED, "") if asked.called else (UNTRIED, "no call reached its attention")}


@torch.no_grad()
def compare(architecture):
    """By way of calling the model: a verdict, and its figure or reason."""
    fa3.integrations.transformers.register()
    torch.manual_seed(0)
    with warnings.catch_warnings(), _rounding_inputs() as calls:
        warnings.simplefilter("ignore")
        return _verdicts(architecture, calls)
