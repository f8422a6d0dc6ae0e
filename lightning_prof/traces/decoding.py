"""A trace file's events, a batch at a time, so that the file is never in memory as a whole.

The text is cut between two events, and each chunk is decoded straight into the few fields that we use. torch writes
JSON by hand, and not always validly. So a chunk that fails is halved until it is small enough for a lenient parser.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct, field

from lightning_prof.store.format import RunError

CHUNK_BYTES = 1 << 20
MAX_BYTES = 16 << 30  # after decompression
MAX_EVENT_BYTES = 64 << 20  # also the limit for the header
_LENIENT_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_EVENT_LIST_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A(?:\xef\xbb\xbf)?\s*\[')
# Inside a string the quote would be escaped, so this is found only between objects.
_EVENT_BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|bp)"\s*:)')
_EVENT_BOUNDARY_IN_TEXT = re.compile(_EVENT_BOUNDARY.pattern.decode())
_SEPARATORS = re.compile(r"[\s,]*")
_BARE_WORD = re.compile(r'(?<=":)\s*(?:-?inf|-?nan|N/A)(?=\s*[,}])')
_STRAY_BACKSLASH = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')
_NULL = Raw(b"null")


class NoTrace(RunError):
    """The file is not a torch.profiler trace."""


class Arguments(Struct, frozen=True, gc=False):
    """An event's `args`. Lists stay undecoded, since they are needed for only a few events."""

    external: int = field(name="External id", default=0)
    correlation: int = 0
    sequence: int = field(name="Sequence number", default=-1)
    forward_thread: int = field(name="Fwd thread id", default=0)
    shapes: Raw = field(name="Input Dims", default=_NULL)
    types: Raw = field(name="Input type", default=_NULL)
    values: Raw = field(name="Concrete Inputs", default=_NULL)
    stack: Raw = field(name="Call stack", default=_NULL)
    legacy_external: int = field(name="external id", default=0)
    allocated_bytes: int = field(name="Bytes", default=0)
    device_type: int = field(name="Device Type", default=0)
    collective: str = field(name="Collective name", default="")
    elements_in: int = field(name="In msg nelems", default=0)
    elements_out: int = field(name="Out msg nelems", default=0)
    dtype: Raw = _NULL
    group_size: int = field(name="Group size", default=0)
    group: Raw = field(name="Process Group Name", default=_NULL)


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Arguments = Arguments()


class DeviceProperties(Struct, frozen=True):
    id: int = 0
    name: str = ""
    major: int = field(name="computeMajor", default=0)
    minor: int = field(name="computeMinor", default=0)


class _Distributed(Struct, frozen=True):
    rank: int | None = None
    world_size: int | None = None


class Header(Struct, frozen=True):
    """The header fields that we use. The rest can hold the recording machine's environment, and is never shown."""

    devices: list[DeviceProperties] = field(name="deviceProperties", default_factory=list)
    distributed: _Distributed = field(name="distributedInfo", default_factory=_Distributed)


_decode_chunk = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode
_lenient_decode = json.JSONDecoder(strict=False).raw_decode


class Decoder:
    """Streams a trace's events in batches. `header` and `notes` are complete once `batches()` is exhausted."""

    def __init__(self, file: IO[bytes], path: str, on_chunk: Callable[[], object]) -> None:
        self.header = Header()
        self.notes: list[str] = []
        self._path = path
        self._on_chunk = on_chunk
        is_gzipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        file.seek(0)
        self._read: Callable[[int], bytes] = gzip.GzipFile(fileobj=file).read1 if is_gzipped else file.read
        self._read_bytes = 0
        self._is_damaged = False
        self._skipped = 0
        self._after_events: bytearray | None = None  # the text after the event list, once that has ended

    def batches(self) -> Iterator[list[Event]]:
        before_events, text = self._find_events()
        while self._after_events is None and (chunk := self._read_chunk()):
            text += chunk
            if (boundary := _last_boundary(text)) is not None:
                yield from self._decode(text[: boundary.start() + 1])
                text = text[boundary.end() :]
                if self._after_events is not None:
                    self._after_events += b"," + text
            elif len(text) > MAX_EVENT_BYTES:
                raise RunError(f"{self._path} has {MAX_EVENT_BYTES >> 20} MB without the end of an event.")
        if self._after_events is None:
            yield from self._decode(text)
        self._finish(before_events)

    def _read_chunk(self) -> bytes:
        chunks: list[bytes] = []
        remaining_bytes = CHUNK_BYTES
        try:
            while remaining_bytes > 0 and not self._is_damaged and (chunk := self._read(remaining_bytes)):
                chunks.append(chunk)
                remaining_bytes -= len(chunk)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._is_damaged = True
        self._read_bytes += CHUNK_BYTES - remaining_bytes
        if self._read_bytes > MAX_BYTES:
            raise RunError(f"{self._path} unpacks to over {MAX_BYTES >> 30} GB, which is the limit.")
        self._on_chunk()
        return b"".join(chunks)

    def _find_events(self) -> tuple[bytes, bytes]:
        """Read up to the start of the event list. Returns the text before it, and what was read after it."""
        text = b""
        while len(text) < MAX_EVENT_BYTES and (chunk := self._read_chunk()):
            searched = max(0, len(text) - 100)
            text += chunk
            if match := _EVENT_LIST_START.search(text, searched):
                return text[: match.start()], text[match.end() :]
        if b"\x00" in text[:4]:
            raise NoTrace(f"{self._path} is no trace: it is binary, or UTF-16 where a trace is UTF-8.")
        if self._is_damaged:
            raise RunError(f"{self._path} is damaged or cut off before its first event.")
        raise NoTrace(
            f"{self._path} is no trace of torch.profiler: it {'has no list traceEvents' if text else 'is empty'}."
        )

    def _decode(self, text: bytes) -> Iterator[list[Event]]:
        if self._after_events is not None:
            self._after_events += b"," + text
            return
        with contextlib.suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
            yield _decode_chunk(b"[%s]" % text)
            return
        boundary = _EVENT_BOUNDARY.search(text, len(text) // 2) or _EVENT_BOUNDARY.search(text)
        if boundary is None or len(text) <= _LENIENT_BYTES:
            yield list(self._decode_leniently(text))
        else:
            yield from self._decode(text[: boundary.start() + 1])
            yield from self._decode(text[boundary.end() :])

    def _decode_leniently(self, data: bytes) -> Iterator[Event]:
        text = _repaired(data)
        at = 0
        while (at := _SEPARATORS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self._after_events = bytearray(text[at + 1 :].encode())
                return
            try:
                plain, at = _lenient_decode(text, at)
            except (ValueError, RecursionError):
                self._skipped += 1
                following = _EVENT_BOUNDARY_IN_TEXT.search(text, at)
                at = len(text) if following is None else following.end()
                continue
            yield from self._as_event(plain)

    def _as_event(self, plain: Any) -> Iterator[Event]:
        """Yield `plain` as an event, without its arguments if they have unexpected types."""
        for attempt in (plain, {**plain, "args": {}}) if isinstance(plain, dict) else ():
            with contextlib.suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
                yield _decode_event(msgspec.json.encode(attempt))
                return
        self._skipped += 1

    def _finish(self, before_events: bytes) -> None:
        after_events = self._after_events
        if after_events is None:
            self._skipped = max(0, self._skipped - 1)  # the truncated event is covered by the note below
            self.notes.append("The file is cut off. The figures are of the events that it still holds.")
        else:
            while len(after_events) < MAX_EVENT_BYTES and (chunk := self._read_chunk()):
                after_events += chunk
            if self._is_damaged:
                self.notes.append("The file's checksum is wrong or missing, so some figures may be too.")
        if self._skipped:
            self.notes.append(f"Events that could not be read are left out: {self._skipped:,}.")
        self.header = _header(_repaired(before_events + bytes(after_events or b"")))


def _last_boundary(text: bytes) -> re.Match[bytes] | None:
    """A boundary between two events, near the end of `text`."""
    back = 1024
    while (boundary := _EVENT_BOUNDARY.search(text, max(0, len(text) - back))) is None and back < min(
        len(text), 4 * CHUNK_BYTES
    ):
        back *= 8
    return boundary


def _repaired(data: bytes) -> str:
    """Repair torch's invalid JSON: `inf` for a bandwidth, and unescaped backslashes and bytes in names."""
    text = _BARE_WORD.sub("null", data.decode(errors="replace"))
    return _STRAY_BACKSLASH.sub(lambda match: match[0] if match[1] else "/", text)


def _header(text: str) -> Header:
    """Parse each header field separately, since what users add to a header is often not valid JSON."""
    header = Header()
    for header_field in msgspec.structs.fields(Header):
        if match := re.search(rf'"{header_field.encode_name}"\s*:\s*', text):
            with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
                value = msgspec.convert(_lenient_decode(text, match.end())[0], header_field.type, strict=False)
                header = msgspec.structs.replace(header, **{header_field.name: value})
    return header
