"""`python -m fa3`, and the package as pip installs it."""

import ast
import re
import shutil
import subprocess
import zipfile

import pytest
import torch

import fa3
from benchmarks.measure import has_hopper
from fa3.__main__ import _main
from support import ROOT, run_python

pytestmark = pytest.mark.slow


def test_precompile_shows_progress_and_skips_what_is_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FA3_CACHE_DIR", str(tmp_path))
    assert _main(["precompile", "--dtype", "fp8", "--head-dim", "64", "--mask", "causal"]) == 0
    printed = capsys.readouterr()
    assert "[8/8]" in printed.err and "Compiled 8 new kernels" in printed.out
    assert fa3.precompile(dtypes=[torch.float8_e4m3fn], head_dims=[64], causal=True) == 0


def test_doctor_says_how_to_mend_each_problem(tmp_path):
    (tmp_path / "file").touch()
    report, _ = run_python("-m", "fa3", "doctor", status=1, FA3_CACHE_DIR=tmp_path / "file", CUDA_VISIBLE_DEVICES="")
    lines = {line[:16].strip(): line[16:].strip() for line in report.splitlines()}
    assert lines["GPU"].startswith("PROBLEM") and "H100" in lines["GPU"]
    assert lines["Cache"].startswith("PROBLEM") and "FA3_CACHE_DIR" in lines["Cache"]
    assert all(lines[name].startswith("ok") for name in ("NVRTC", "CUTLASS headers", "CCCL headers", "Compiling"))


@pytest.mark.gpu
def test_doctor_is_content_on_hopper(capsys):
    assert _main(["doctor"]) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out


def _write_wheel(folder, name, version, *needs):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        lines = [
            "Metadata-Version: 2.1",
            f"Name: {name}",
            f"Version: {version}",
            *(f"Requires-Dist: {x}" for x in needs),
        ]
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def test_installing_keeps_a_pytorch_for_cuda_12(tmp_path):
    """With empty wheels that have the real ones' requirements."""
    for torch_version, cuda in (("2.10.0", "12.9.4"), ("2.11.0", "13.0.3")):
        _write_wheel(tmp_path, "torch", torch_version, f"cuda-bindings=={cuda}")
        _write_wheel(tmp_path, "cuda-python", cuda, f"cuda-bindings~={cuda}")
        _write_wheel(tmp_path, "cuda-bindings", cuda)
    _write_wheel(tmp_path, "nvidia-cutlass", "4.2.0", "cuda-python>=11.8.0")
    for name in ("einops", "numpy", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl"):
        _write_wheel(tmp_path, name, "13.0.0")
    needs = re.search(r"^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)[1]
    _write_wheel(tmp_path, "fa3", "0", *ast.literal_eval(needs))
    run_python("-m", "venv", "--without-pip", tmp_path / "venv")
    install = ("-m", "pip", "--isolated", "--python", tmp_path / "venv", "install", "--no-index", "-f", tmp_path)
    run_python(*install, "torch==2.10.0", cwd=tmp_path, PYTHONPATH="")
    plan = run_python(*install, "--dry-run", "fa3", cwd=tmp_path, PYTHONPATH="")[0].splitlines()[-1]
    assert "cuda-python-12.9.4" in plan.replace("_", "-") and "torch" not in plan


USE_INSTALLED = """
import sys, torch, fa3
from fa3._jit import toolchain
assert str(toolchain.source_root()).startswith(sys.argv[1])
assert fa3.precompile(dtypes=[torch.bfloat16], head_dims=[128], causal=False) == 8
x = torch.full((1, 9, 1, 128), 3.0, device=sys.argv[2]).bfloat16()
print(float(fa3.forward(x, x, x).mean()))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_compiles_and_runs(tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    for tree in ("hopper", "csrc", "python"):
        shutil.copytree(ROOT / tree, source / tree, ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":  # built from the source distribution, which tests that too
        run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("fa3-*-py3-none-any.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement)
    shutil.rmtree(source)
    device = "cuda" if has_hopper() else "cpu"
    code = f"import sys; sys.path.insert(0, sys.argv[1])\n{USE_INSTALLED}"
    assert run_python("-c", code, site, device, cwd=tmp_path, FA3_CACHE_DIR=tmp_path / "cache")[0] == "3.0\n"
