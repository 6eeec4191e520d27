"""The plug-ins for vLLM and SGLang, under the servers' own code. `./run servers` fetches that."""

import importlib.metadata
import importlib.util
import os
import sys

import pytest

import fa3
from support import ROOT, run_python

RELEASES = ("vllm-0.26.0", "vllm-0.36.0", "sglang-0.5.17", "sglang-1.0.1")


def path_with(release):
    folder = ROOT / ".venv" / "servers" / release
    if not folder.is_dir():
        pytest.skip(f"needs {release}, which ./run servers fetches")
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_under_the_server(device, release):
    cases, marks = f"tests/servers/in_{release.split('-')[0]}.py", "gpu" if device == "cuda" else "not gpu"
    stdout, _ = run_python("-m", "pytest", "-q", cases, "-m", marks, FA3_SERVE=1, PYTHONPATH=path_with(release))
    assert " passed" in stdout and " skipped" not in stdout


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["llama", "llama-fp8-cache", "deepseek"])
def test_a_whole_vllm_engine(model):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM installed, with its native libraries")
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "VLLM_USE_FLASHINFER_SAMPLER": 0, "VLLM_NO_USAGE_STATS": 1}
    stdout, _ = run_python(ROOT / "tests/servers/vllm_engine.py", model, FA3_SERVE=1, **settings)
    assert f"{model} 1500 " in stdout


@pytest.mark.parametrize(("server", "group"), [("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")])
@pytest.mark.parametrize("value", ["", "0"])
def test_installing_alone_does_not_touch_a_server(server, group, value, monkeypatch):
    monkeypatch.setenv("FA3_SERVE", value)
    monkeypatch.setitem(sys.modules, server, None)  # importing it would raise
    (entry,) = importlib.metadata.entry_points(group=group, name="fa3")
    assert entry.load() is getattr(fa3.integrations, server).register
    entry.load()()
