"""Writes the C++ that turns a header's kernel template into one kernel."""

import ctypes
import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .tensor_map import TensorMap

ENTRY_POINT = "fa3_kernel"

_CPP_TYPES: dict[type, str] = {
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_void_p: "void*",
    TensorMap: "TensorMap",
}


@dataclass(frozen=True)
class Program:
    title: str
    source: str
    params: type[ctypes.Structure]
    threads: int
    shared_bytes: int

    @functools.cached_property
    def digest(self) -> bytes:
        """Stands for the source where keeping that would waste memory."""
        return hashlib.sha256(self.source.encode()).digest()


def _member(field: str, kind: Any) -> tuple[str, type]:
    """Its declarator, and its type or that of its elements."""
    if issubclass(kind, ctypes.Array) and kind not in _CPP_TYPES:
        return f"{field}[{kind._length_}]", kind._type_
    return field, kind


def declare_struct(struct: type[ctypes.Structure], declared: set[type]) -> str:
    """The C++ twin of a ctypes structure, after those of its members, with every offset checked."""
    if struct in declared:
        return ""
    declared.add(struct)
    name, fields = struct.__name__, [(field[0], field[1]) for field in struct._fields_]
    members = [_member(field, kind) for field, kind in fields]
    text = "".join(declare_struct(kind, declared) for _, kind in members if issubclass(kind, ctypes.Structure))
    text += f"struct {name} {{\n"
    text += "".join(f"  {_CPP_TYPES.get(kind, kind.__name__)} {member};\n" for member, kind in members) + "};\n"
    for field, _ in fields:
        text += f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {getattr(struct, field).offset});\n"
    return text + f"static_assert(sizeof({name}) == round_up({ctypes.sizeof(struct)}, alignof({name})));\n"


def _declare_option(name: str, value: bool | int | str) -> str:
    camel_case = name.title().replace("_", "")
    if isinstance(value, str):
        return f"  using {camel_case} = {value};\n"
    return f"  static constexpr {type(value).__name__} k{camel_case} = {str(value).lower()};\n"


def make_program(
    title: str,
    header: str,
    function: str,
    params: type[ctypes.Structure],
    options: Mapping[str, bool | int | str],
    *,
    threads: int,
    shared_bytes: int = 0,
    min_blocks: int = 1,
    definitions: Iterable[str] = (),
) -> Program:
    """A kernel that calls `function<Config>(params)`. Config holds the options: strings name types."""
    config = {**options, "threads": threads, "shared_bytes": shared_bytes}
    source = (
        f'#include "{header}"\n'
        "namespace fa3 {\n"
        + "".join(definitions)
        + declare_struct(params, set())
        + f"struct Config {{\n{''.join(_declare_option(*option) for option in config.items())}}};\n"
        + f'extern "C" __global__ void __launch_bounds__({threads}, {min_blocks})\n'
        + f"{ENTRY_POINT}(__grid_constant__ {params.__name__} const params) {{ {function}<Config>(params); }}\n"
        + "}\n"
    )
    return Program(title, source, params, threads, shared_bytes)
