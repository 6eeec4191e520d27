"""A sample of the sweep in architectures/: the families that once differed from eager attention, and seeded others."""

import random

import pytest

pytest.importorskip("transformers")

from architectures.compare import FAULTS, MATCHES, MIXES_AND_WARNS, REFUSED, compare
from architectures.tiny import model_names

NAMES = list(model_names())
HARD = [
    "pegasus_x",
    "nllb-moe",
    "bridgetower",
    "modernbert",
    "doge",
    "clip",
    "llava",
    "qwen2_vl",
    "t5",
    "whisper",
    "kosmos-2",
    "informer",
]


@pytest.mark.parametrize("name", HARD)
def test_hard_families_match(name):
    verdicts = compare(name)
    assert {verdict for verdict, _ in verdicts.values()} == {MATCHES}, verdicts


@pytest.mark.slow
@pytest.mark.parametrize("name", random.Random(0).sample(NAMES, 40))
def test_no_family_differs_silently(name):
    verdicts = compare(name)
    assert not [verdict for verdict, _ in verdicts.values() if verdict in FAULTS], verdicts


@pytest.mark.skipif("dots3_note_text" not in NAMES, reason="needs a newer transformers")
def test_packing_is_not_lost_in_the_layers_that_make_their_own_mask():
    verdicts = {way: verdict for way, (verdict, _) in compare("dots3_note_text").items()}
    assert (verdicts["packed"], verdicts["packed_by_offsets"]) == (REFUSED, MATCHES)


@pytest.mark.parametrize(
    ("name", "way"), [("mobilebert", "packed"), ("tipsv2", "packed"), ("glm5_next_text", "packed_by_offsets")]
)
def test_layers_that_mix_packed_documents_get_a_warning(name, way):
    assert compare(name)[way][0] == MIXES_AND_WARNS


def test_the_comparison_sees_a_wrong_mask(monkeypatch):
    monkeypatch.setattr("fa3.integrations._transformers.masks._find_rules", lambda _: {})
    assert all(verdict in FAULTS for verdict, _ in compare("llama").values())
