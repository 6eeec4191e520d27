"""The Python samples of each page run, one after the other, and its links lead somewhere."""

import doctest
import inspect
import re

import pytest
import torch
import torch.distributed as dist

import fa3
from support import ROOT
from test_released import public_functions

# flash-attn's packed forms, helpers and passes are documented by flash-attn, and in brief here.
_BRIEF = r"\._flash_attn|flash_attn\.(bert_padding|flash_attn_interface|\w+packed)"
FUNCTIONS = {name: function for name, function in public_functions().items() if not re.search(_BRIEF, name)}
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run(page, device, one_rank):
    names = {}
    for sample in samples(page):
        try:
            exec(compile(sample.replace('"cuda"', f'"{device}"'), page.name, "exec"), names)
        except (OSError, ModuleNotFoundError) as error:
            if "from_pretrained" not in sample:
                raise
            pytest.skip(f"the samples ran up to one that needs a pretrained model: {error}")
    results = [names[name] for name in ("out", "tokens", "update") if name in names]
    assert results and all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_examples_run(name, device, one_rank, monkeypatch):
    monkeypatch.setattr("fa3._tools.precompile.compile_missing", lambda *_: 0)
    examples = doctest.DocTestParser().get_examples(FUNCTIONS[name].__doc__)
    assert examples
    exec("".join(each.source for each in examples).replace('"cuda"', f'"{device}"'), {"torch": torch, "fa3": fa3})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstrings_have_arguments_result_and_example(name):
    text, signature = FUNCTIONS[name].__doc__, inspect.signature(FUNCTIONS[name])
    assert "Example:" in text
    assert "Args:" in text or not signature.parameters
    assert "Returns:" in text or signature.return_annotation is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
