"""The ways that a model is called. Each returns the numbers to compare, or raises if it does not suit the model."""

import itertools
import traceback

import torch

import fa3

from . import media

LENGTH, DOCUMENTS = 24, [9, 1, 14]


def _tokens(batch, length=LENGTH):
    return media.tokens(batch, length)


def _floats(results):
    """The first result, and each last hidden state."""
    if isinstance(results, torch.Tensor):
        return [results] if results.is_floating_point() else []
    named = dict(results) if hasattr(results, "keys") else dict(enumerate(results))
    named = {name: x for name, x in named.items() if isinstance(x, torch.Tensor | tuple | list | dict)}
    wanted = [
        x
        for at, (name, x) in enumerate(named.items())
        if at == 0 or any(w in str(name) for w in ("last_hidden", "output"))
    ]
    return [tensor for each in wanted for tensor in _floats(each)]


def _flat(results, present=None):
    tensors = _floats(results)
    if present is not None:  # what is pooled from a row that starts with padding may come from that padding
        tensors = [x[present] if x.shape[:2] == present.shape else x[(0,) * min(x.ndim, 1)] for x in tensors]
        tensors = [x for x in tensors if x.shape != (len(present),)]
    return torch.cat([x.flatten() for x in tensors])


def _call(model, tokens, **options):
    """Adds what the model needs beside the text."""
    text = {"input_ids": tokens} if media.takes(model, "input_ids") else {}
    if media.takes(model, "decoder_input_ids"):
        text["decoder_input_ids"] = _tokens(len(tokens), 11)
    return _first_that_runs(model, [text | guess | options for guess in media.guesses(model, len(tokens))])


def is_refusal(error):
    """Whether it is one of fa3's own, which say what is wrong."""
    is_clear = isinstance(error, NotImplementedError | ValueError | TypeError)
    return is_clear and traceback.extract_tb(error.__traceback__)[-1].filename.startswith(fa3.__path__[0])


def _first_that_runs(function, guesses):
    failures = []
    for guess in guesses:
        try:
            torch.manual_seed(0)  # some models mask patches at random
            return function(**guess)
        except Exception as error:
            failures.append(error)
    raise next((error for error in failures if is_refusal(error)), failures[-1])


def unpadded(model):
    return _flat(_call(model, _tokens(2)))


def with_a_mask_of_ones(model):
    return _flat(_call(model, _tokens(2), attention_mask=torch.ones(2, LENGTH, dtype=torch.long)))


def padded(model):
    if not media.takes(model, "input_ids"):
        given = next(each for each in media.guesses(model, 2) if each and "pixel" not in next(iter(each)))
        steps = next(iter(given.values())).shape[1]
        present = torch.arange(steps) < torch.tensor([[steps], [steps * 2 // 3]])
        results = _floats(model(**given, attention_mask=present.long()))[0]
        return results[:, : results.shape[1] // 2].flatten()
    present = torch.stack([torch.arange(LENGTH) < 17, torch.arange(LENGTH) >= 5])
    return _flat(_call(model, _tokens(2), attention_mask=present.long()), present)


def cached(model):
    """A prompt, more of it, and one token."""
    tokens, present = _tokens(2), torch.arange(LENGTH) >= torch.tensor([[0], [5]])
    found, cache = [], None
    for start, stop in itertools.pairwise([0, 15, LENGTH - 1, LENGTH]):
        name = "cache" if media.takes(model, "cache") else "past_key_values"
        options = {"attention_mask": present[:, :stop].long(), "use_cache": True, name: cache}
        results = model(input_ids=tokens[:, start:stop], **options)
        cache = results.get(name) or results.past_key_values
        found.append(_flat(results, present[:, start:stop]))
    return torch.cat(found)


def images(model):
    """The tower of a model that also takes text, or a tower that takes the patches of several images."""
    grids = next((name for name in ("grid_thw", "image_grid_thw") if media.takes(model, name)), None)
    if grids is None:
        return _flat(model.get_image_features(pixel_values=media.pictures(model, 2)))
    tower = getattr(model, "get_image_features", model)
    name = "hidden_states" if tower is model and media.takes(model, "hidden_states") else "pixel_values"
    return _flat(_first_that_runs(tower, [{name: each, grids: media.GRIDS} for each in media.patches(model)]))


def _positions():
    return torch.cat([torch.arange(length) for length in DOCUMENTS])[None]


def alone(model):
    """What the packed ways must give."""
    if not media.takes(model, "position_ids"):
        raise TypeError("it takes no positions")
    parts = zip(_tokens(1).split(DOCUMENTS, 1), _positions().split(DOCUMENTS, 1), strict=True)
    # With no mask, some families' eager attention sees the future.
    outputs = (model(input_ids=part, position_ids=at, attention_mask=torch.ones_like(part)) for part, at in parts)
    return torch.cat([_floats(each)[0][0].flatten() for each in outputs])


def packed(model, **options):
    return _floats(model(input_ids=_tokens(1), position_ids=_positions(), **options))[0][0].flatten()


def packed_by_offsets(model):
    offsets = torch.tensor([0, *itertools.accumulate(DOCUMENTS)], dtype=torch.int32)
    longest = max(DOCUMENTS)
    return packed(model, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=longest, max_length_k=longest)


def packed_and_padded(model):
    tokens, positions = (torch.nn.functional.pad(x, (0, 4)) for x in (_tokens(1), _positions()))
    present = (torch.arange(LENGTH + 4) < LENGTH)[None].long()
    return _floats(model(input_ids=tokens, position_ids=positions, attention_mask=present))[0][0, :LENGTH].flatten()


PLAIN_WAYS = (unpadded, padded, cached, images)
PACKED_WAYS = (packed, packed_by_offsets, packed_and_padded)
