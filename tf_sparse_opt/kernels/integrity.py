"""Finds damage in the library before the dynamic loader, which would crash on it, maps the file.

setup.py appends a checksum to the library. Tools that rewrite binaries, such as `strip`, drop it,
so a library without one is held only to being complete. setup.py runs this file without
TensorFlow, so it imports nothing from the package.
"""

from __future__ import annotations

import hashlib
import struct
from pathlib import Path

_ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_MARK = b"tso-sha256"
_SEAL_SIZE = len(_MARK) + hashlib.sha256().digest_size
_STRING_TABLE = 3


def seal(library: Path) -> None:
    """Appends the checksum, once. Only to ELF files: it would void a signature on macOS."""
    content = library.read_bytes()
    if content.startswith(_ELF) and not _is_sealed(content):
        library.write_bytes(content + _seal_of(content))


def damage(library: Path) -> str | None:
    """What is wrong with the file, or None."""
    content = library.read_bytes()
    if _is_sealed(content):
        if content[-_SEAL_SIZE:] != _seal_of(content[:-_SEAL_SIZE]):
            return "does not match its checksum"
    elif content.startswith(_ELF) and not _is_complete(content):
        return "is incomplete"
    return None


def _is_sealed(content: bytes) -> bool:
    return content[-_SEAL_SIZE:].startswith(_MARK)


def _seal_of(content: bytes) -> bytes:
    return _MARK + hashlib.sha256(content).digest()


def _is_complete(elf: bytes) -> bool:
    """Whether the table of sections, which linkers write at the end of the file, is there."""
    try:
        start, entry_size, count, names = struct.unpack_from("<40xQ10x3H", elf)
        (kind,) = struct.unpack_from("<4xI", elf, start + names * entry_size)
    except (struct.error, OverflowError):
        return False
    return kind == _STRING_TABLE and start + count * entry_size <= len(elf)
