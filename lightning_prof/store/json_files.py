"""Encode records as JSON files with a checksum, and decode them. Only here is stored data untyped.

msgspec turns records into plain data and checks them on the way back. The text itself is left to `json`, which can
write the lone surrogates that a name may hold.
"""

from __future__ import annotations

import json
import zlib
from typing import Any, TypeVar

import msgspec
import numpy as np

from lightning_prof.store.format import FORMAT, RunError

R = TypeVar("R", bound=msgspec.Struct)


def to_plain(record: msgspec.Struct) -> dict[str, Any]:
    plain: dict[str, Any] = msgspec.to_builtins(record, enc_hook=_as_plain)
    return plain


def encode(record: msgspec.Struct) -> bytes:
    text = _canonical(to_plain(record))
    return b'%s,"crc32":%d}\n' % (text[:-1], zlib.crc32(text))


def decode(data: bytes, record_type: type[R], path: str) -> R:
    """Parse a record. Raises RunError, naming `path`, if it is damaged or its format is newer than this release."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged: it is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise RunError(f"{path} is damaged: it holds no JSON object.")
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise RunError(
            f"{path} has format {version}, newer than this release reads ({FORMAT}). Upgrade lightning-prof."
        )
    if content.pop("crc32", None) != zlib.crc32(_canonical(content)):
        raise RunError(f"{path} is damaged: its checksum does not match.")
    try:
        return msgspec.convert(content, record_type, strict=False)  # 0.1.0 stored some NumPy numbers as text
    except msgspec.ValidationError as error:
        raise RunError(f"{path} is damaged: {error}.") from None


def _canonical(content: dict[str, Any]) -> bytes:
    """The compact JSON that the checksum covers, so that a file survives reformatting and changed line ends."""
    return json.dumps(content, separators=(",", ":")).encode()


def _as_plain(value: object) -> object:
    """Convert a value that msgspec cannot encode, such as a NumPy integer, so that it does not cost the whole file."""
    if isinstance(value, np.generic):
        return value.item()
    return "".join(str(value))  # of exactly the type str, even for a subclass
