"""Turns source text into a cubin. Needs no GPU."""

import re
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from . import toolchain

# Without --no-source-include, a header in the working folder would stand in for ours.
FLAGS = (
    "--no-source-include",
    "-arch=sm_90a",
    "-std=c++17",
    "-default-device",
    "-DNDEBUG",
    "--use_fast_math",
    "--ptxas-options=-v",
)


class Compiled(NamedTuple):
    cubin: bytes
    log: str

    def slowdowns(self) -> list[str]:
        """The lines in which ptxas reports, as mere information, spills, serialised wgmma or an ignored setmaxnreg."""
        pattern = r"[1-9]\d* bytes (spill|stack)|Potential Performance Loss|setmaxnreg"
        return [line for line in self.log.splitlines() if re.search(pattern, line)]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def compile_source(source: str) -> Compiled:
    options = [option.encode() for option in (*FLAGS, *(f"-I{folder}" for folder in toolchain.include_folders()))]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.decode(errors="replace").rstrip("\0")
        if failed:
            raise RuntimeError(f"fa3 could not compile a kernel; `python -m fa3 doctor` checks the set-up.\n{text}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
