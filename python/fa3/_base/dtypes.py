"""The dtypes that kernels take, and their names."""

import torch

FP8 = torch.float8_e4m3fn
FP8_STORAGE = (FP8, torch.float8_e5m2)
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *SIXTEEN_BITS)
INTEGERS = (torch.int32, torch.int64)
CPP_TYPES = {
    torch.bfloat16: "bfloat16_t",
    torch.float16: "half_t",
    torch.float32: "float",
    FP8: "float_e4m3_t",
    torch.float8_e5m2: "float_e5m2_t",
}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8: "fp8"}
STORAGE_NAMES = DTYPE_NAMES | {torch.float8_e5m2: "e5m2"}


def output_dtype(input_dtype: torch.dtype, half: bool = False) -> torch.dtype:
    """`half` is whether FP8 inputs are to give FP16."""
    return (torch.float16 if half else torch.bfloat16) if input_dtype in FP8_STORAGE else input_dtype


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot pad or index FP8 on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
