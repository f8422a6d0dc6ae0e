"""Write to the user's log, whatever its handlers can encode and whatever they raise."""

from __future__ import annotations

import locale
import logging
import sys
from collections.abc import Iterator

from lightning_prof import signals

_IN_ASCII = str.maketrans({"█": "#", "…": "~", **dict.fromkeys("▏▎▍▌▋▊▉", "|")})


def encodable(text: str, encoding: str) -> str:
    """Adapt `text` so that `encoding` can encode it. Without Unicode, a report's bars are drawn in ASCII."""
    if not encoding.lower().startswith("utf"):
        text = text.translate(_IN_ASCII)
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def write(logger_name: str, level: int, text: str) -> None:
    logger = logging.getLogger(logger_name)
    with signals.suppress(Exception):  # there is nowhere left to report a failure
        for encoding in {"utf-8", *_encodings(logger)}:
            text = encodable(text, encoding)
        logger.log(level, text)


def report(logger_name: str, text: str) -> None:
    """Log a report, or print it to stderr if neither Lightning nor the script has set up logging to show it."""
    logger = logging.getLogger(logger_name)
    if logger_name.partition(".")[0] in sys.modules or (logger.hasHandlers() and logger.isEnabledFor(logging.INFO)):
        write(logger_name, logging.INFO, text)
        return
    with signals.suppress(Exception):
        print(encodable(text, sys.stderr.encoding or "utf-8"), file=sys.stderr, flush=True)


def _encodings(logger: logging.Logger) -> Iterator[str]:
    for handler in logger.handlers:
        encoding = getattr(getattr(handler, "stream", None), "encoding", None)
        if encoding is None and isinstance(handler, logging.FileHandler):  # it has not opened its file yet
            encoding = handler.encoding or "locale"
        if encoding == "locale":
            encoding = locale.getpreferredencoding(False)
        if isinstance(encoding, str):
            yield encoding
    if logger.propagate and logger.parent is not None:
        yield from _encodings(logger.parent)
