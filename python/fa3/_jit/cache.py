"""The disk cache of cubins. It takes no locks: an entry is one checksummed file, published by an atomic rename."""

import contextlib
import hashlib
import os
import sys
import uuid
import warnings
from pathlib import Path

from . import compiler, toolchain
from .program import Program

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("FA3_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fa3")


def entry_path(program: Program) -> Path:
    fingerprint = toolchain.fingerprint(toolchain.included_headers(program.source))
    key = hashlib.sha256(fingerprint + repr((compiler.FLAGS, program.source)).encode())
    return folder() / f"{key.hexdigest()[:32]}.cubin"


def read(program: Program) -> bytes | None:
    """A missing, unreadable or damaged entry is a miss."""
    try:
        entry = entry_path(program).read_bytes()
    except OSError:
        return None
    cubin = entry[:-_CHECKSUM_BYTES]
    return cubin if hashlib.sha256(cubin).digest() == entry[-_CHECKSUM_BYTES:] else None


def write(program: Program, cubin: bytes) -> None:
    path = entry_path(program)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def cubin(program: Program) -> bytes:
    if (cached := read(program)) is not None:
        return cached
    print(f"fa3: compiling {program.title} on first use (a few seconds), to be kept in {folder()}", file=sys.stderr)
    compiled = compiler.compile_source(program.source).cubin
    try:
        write(program, compiled)
    except OSError as error:
        warnings.warn(
            f"fa3 cannot write its kernel cache in {folder()} ({error.strerror}), so every process compiles again. "
            "Set FA3_CACHE_DIR to a writable folder.",
            RuntimeWarning,
            stacklevel=2,
        )
    return compiled
