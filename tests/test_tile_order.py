"""The kernels' own tile order, compiled for the host."""

import ctypes
import itertools
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fa3._attention.kernels.schedule import Schedule, make_schedule
from support import ROOT

Visit = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32)


@pytest.fixture(scope="module")
def list_tiles(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    sources, library = ROOT / "tests" / "tile_order", tmp_path_factory.mktemp("tile_order") / "library.so"
    text = f"struct Schedule {{ unsigned {', '.join(name for name, _ in Schedule._fields_)}; }};\n"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{sources}", f"-I{ROOT}", "-o", library, "-xc++", "-"]
    subprocess.run(command, input=text + (sources / "list_tiles.cpp").read_text(), text=True, check=True)
    function = ctypes.CDLL(str(library)).list_tiles

    def tiles(heads, row_tiles, workers, causal):
        found = []
        function(
            ctypes.byref(make_schedule(heads, row_tiles, workers)), causal, Visit(lambda *tile: found.append(tile))
        )
        return found

    return tiles


@settings(max_examples=400)
@given(st.integers(1, 70), st.integers(1, 40), st.sampled_from([1, 2, 7, 57, 66, 114, 132]), st.booleans())
def test_every_tile_is_visited_once(list_tiles, heads, row_tiles, workers, causal):
    visited = sorted(tile[1:] for tile in list_tiles(heads, row_tiles, min(workers, heads * row_tiles), causal))
    assert visited == list(itertools.product(range(heads), range(row_tiles)))


@given(st.integers(16, 200), st.integers(8, 140))
def test_causal_work_is_balanced_to_within_one_long_tile(list_tiles, heads, row_tiles):
    heads += heads % 2
    loads = [0] * 132
    for worker, _, row_tile in list_tiles(heads, row_tiles, 132, True):
        loads[worker] += row_tile + 1
    assert max(loads) <= sum(loads) / 132 + row_tiles
