"""The disk cache, and finding the toolchain."""

import dataclasses
import functools
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fa3._jit import cache, toolchain
from fa3._operations.transpose import transpose_program
from fa3._tools.precompile import compile_missing
from support import ROOT, finish, start_python

PROGRAM = dataclasses.replace(transpose_program(64), source='extern "C" __global__ void k(int* p) { *p = 1; }')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FA3_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_compiles_once_and_says_so_in_one_line(capsys):
    first = cache.cubin(PROGRAM)
    (line,) = capsys.readouterr().err.splitlines()
    assert PROGRAM.title in line and "first use" in line
    assert cache.cubin(PROGRAM) == first and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
    ids=["truncated", "empty", "one bit"],
)
def test_a_damaged_entry_is_replaced(damage):
    good, path = cache.cubin(PROGRAM), cache.entry_path(PROGRAM)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read(PROGRAM) is None
    assert cache.cubin(PROGRAM) == good == cache.read(PROGRAM)


def test_an_unwritable_cache_is_a_warning_except_to_precompile(folder):
    folder.write_text("a file where the folder should be stops even root")
    with pytest.warns(RuntimeWarning, match="FA3_CACHE_DIR"):
        assert cache.cubin(PROGRAM).startswith(b"\x7fELF")
    with pytest.raises(OSError):
        compile_missing([PROGRAM])


def test_threads_that_need_one_kernel_compile_it_once(capsys):
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(cache.cubin, [transpose_program(16)] * 16))) == 1
    assert capsys.readouterr().err.count("compiling") == 1


@pytest.mark.parametrize(("name", "inside"), [("FA3_CACHE_DIR", "kc"), ("XDG_CACHE_HOME", "kc/fa3")])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, name, inside):
    monkeypatch.delenv("FA3_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(name, "~/kc")
    cache.cubin(PROGRAM)
    assert len(list((tmp_path / inside).iterdir())) == 1


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "None"])
def test_compiling_needs_no_stderr(monkeypatch, capsys, closed):
    stream = io.StringIO()
    stream.close()
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stream if closed else None)
        assert (
            cache.cubin(PROGRAM) and compile_missing([dataclasses.replace(PROGRAM, source=PROGRAM.source + " ")]) == 1
        )
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("version", "advice"), [("12.8", "nvrtc-cu12"), ("13.0", "nvrtc>=13,<14"), (None, "nvrtc>=13,<14")]
)
def test_a_missing_nvrtc_names_the_package_for_this_cuda(monkeypatch, version, advice):
    def fail():
        raise RuntimeError("Failure finding libnvrtc.so.12 or libnvrtc.so.13")

    monkeypatch.setattr("torch.version.cuda", version)
    monkeypatch.setattr(toolchain.nvrtc, "nvrtcVersion", fail)
    with pytest.raises(toolchain.ToolchainError, match=f"Run: pip install .*{advice}"):
        toolchain.nvrtc_version.__wrapped__()


def test_the_key_follows_the_headers_but_not_their_place(tmp_path, monkeypatch):
    for tree in ("hopper", "csrc"):
        shutil.copytree(ROOT / tree, tmp_path / tree)
    headers = ("hopper/forward/kernel.cuh",)
    here, fresh = toolchain.fingerprint(headers), functools.partial(toolchain.fingerprint.__wrapped__, headers)
    monkeypatch.setattr(toolchain, "source_root", lambda: tmp_path)
    assert fresh() == here
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "nvrtc_version", lambda: (99, 0))
        assert fresh() != here
    (tmp_path / "hopper" / "mask.cuh").write_text("// changed")
    assert fresh() != here
    assert cache.entry_path(PROGRAM) != cache.entry_path(transpose_program(64))


RACE = """
import hashlib
from fa3._jit import cache
from fa3._operations.transpose import transpose_program
print(hashlib.sha256(cache.cubin(transpose_program(64))).hexdigest())
"""


@pytest.mark.slow
def test_eight_processes_on_an_empty_cache(folder):
    processes = [start_python("-c", RACE) for _ in range(8)]
    assert len({finish(process)[0] for process in processes}) == 1
    assert list(folder.iterdir()) == [cache.entry_path(transpose_program(64))]
    assert cache.read(transpose_program(64))


@pytest.mark.parametrize(
    ("version", "advice"),
    [((12, 8), "pip install nvidia-cuda-cccl-cu12"), ((13, 0), "pip install 'nvidia-cuda-cccl==13")],
)
def test_missing_headers_name_the_package_for_this_cuda(monkeypatch, version, advice):
    monkeypatch.setattr(toolchain, "nvrtc_version", lambda: version)
    monkeypatch.setattr(toolchain, "_cuda_folders", lambda component: [])
    with pytest.raises(toolchain.ToolchainError, match=advice):
        toolchain.include_folders()
