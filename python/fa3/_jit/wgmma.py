"""Writes the specialisations of `Wgmma` (csrc/cutlass_kernels/wgmma.cuh) that a kernel uses."""

_PTX_TYPES = {"bfloat16_t": "bf16", "half_t": "f16", "float_e4m3_t": "e4m3", "float_e5m2_t": "e5m2", "int8_t": "s8"}


def _function(element: str, n: int, mn_major_b: bool, mn_major_a: bool, *, a_in_registers: bool, assign: bool) -> str:
    kind, count = _PTX_TYPES[element], n // 2
    a_operands = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    inputs = [*a_operands, '"l"(b)', '"r"(0)' if assign else '"r"(int(keep))']
    # Integer sums lie in the bits of the same floats. So does their seed, or ptxas would wait between the two.
    output = 'r"(reinterpret_cast<int&>(d[{}]))' if kind in ("s8", "e5m2") else 'f"(d[{}])'
    outputs = [f'"{"=" if assign else "+"}{output.format(i)}' for i in range(count)]
    *slots, b, keep = (f"%{i}" for i in range(count + len(inputs)))
    d, a = ", ".join(slots[:count]), ", ".join(slots[count:])
    # Only 16-bit operands in shared memory can be transposed, and only those take a flag for it.
    is_wide = kind.endswith("16")
    transposes = f", {int(mn_major_a)}" * (not a_in_registers) + f", {int(mn_major_b)}" if is_wide else ""
    sums, signs = ("s32", "") if kind == "s8" else ("f32", ", 1, 1")
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{16 if is_wide else 32}.{sums}.{kind}.{kind} "
        f"{{{d}}}, {f'{{{a}}}' if a_in_registers else a}, {b}, p{signs}{transposes};"
    )
    arguments = f"float* d, {'uint32_t const*' if a_in_registers else 'uint64_t'} a, uint64_t b"
    return (
        f"  static CUTE_DEVICE void {f'assign({arguments})' if assign else f'add({arguments}, bool keep)'} {{\n"
        f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, {keep}, 0; {instruction}}}"\n'
        f"        : {', '.join(outputs)} : {', '.join(inputs)});\n"
        "  }\n"
    )


def define_wgmma(element: str, n: int, mn_major_b: bool, mn_major_a: bool = False) -> str:
    functions = "".join(
        _function(element, n, mn_major_b, mn_major_a, a_in_registers=a_in_registers, assign=assign)
        for a_in_registers in (True, False)
        for assign in (True, False)
    )
    layouts = f"{mn_major_b}, {mn_major_a}".lower()
    return f"template <>\nstruct Wgmma<{element}, {n}, {layouts}> {{\n{functions}}};\n"
