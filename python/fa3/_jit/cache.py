"""The disk cache of cubins. Processes share it without locks: an entry is one checksummed file, renamed into place."""

import contextlib
import hashlib
import os
import sys
import threading
import uuid
import warnings
from pathlib import Path

from . import compiler, toolchain
from .program import Program

_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Threads that need the same kernel wait for the first to compile it. A forked child must not inherit a held lock.
_compiling: dict[bytes, threading.Lock] = {}
os.register_at_fork(after_in_child=_compiling.clear)


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fa3")
    return Path(os.path.expanduser(os.environ.get("FA3_CACHE_DIR") or default))


def announce(line: str) -> None:
    """A daemon's stderr may be closed, or None."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{line}\n")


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
    with _compiling.setdefault(program.digest, threading.Lock()):
        return read(program) or _compile(program)


def _compile(program: Program) -> bytes:
    announce(f"fa3: compiling {program.title} on first use (a few seconds), to be kept in {folder()}")
    compiled = compiler.compile_source(program.source).cubin
    try:
        write(program, compiled)
    except OSError as error:
        with contextlib.suppress(ValueError):  # from a closed stderr
            warnings.warn(
                f"fa3 cannot write its kernel cache in {folder()} ({error.strerror}), so every process compiles again. "
                "Set FA3_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=2,
            )
    return compiled
