"""benchmarks.hosts at small sizes. No time is asserted."""

import pytest
import torch

from benchmarks import hosts


@pytest.mark.parametrize(("make", "size"), [(hosts.flux_blocks, 64), (hosts.wan_block, (1, 8, 8))])
def test_diffusers_contenders_differ_by_rounding(device, make, size):
    pytest.importorskip("diffusers")
    contenders = make(device, 1, size)
    lines, correct = hosts.measure(contenders, 2)
    assert correct and [line[0] for line in lines] == ["sdpa", "fa3", "fa3, fp8"]
    assert not torch.equal(contenders["fa3"](), contenders["fa3, fp8"]())


def test_continuous_batching(device):
    pytest.importorskip("transformers")
    from test_transformers import language_models

    assert hosts.measure(hosts.continuous_batching(language_models("llama", device).ours, 5, 40), 2)[1]


@pytest.mark.parametrize("want", [torch.ones(8), torch.arange(8)])
def test_a_wrong_result_is_noticed(want):
    assert not hosts.measure({"sdpa": lambda: want, "fa3": lambda: want + 1}, 2)[1]
