"""Make our profilers subclasses of Lightning's `Profiler`, without importing Lightning into a script that has none."""

from __future__ import annotations

import abc
import sys
from typing import Any

from lightning_prof import imports
from lightning_prof.hosts.lightning.private_names import PACKAGE_NAMES, PROFILER_MODULE


class _Base(metaclass=abc.ABCMeta):  # noqa: B024
    """A fixed first base for `AnyProfiler`. Python lets a class's bases change only while the first one stays."""

    # What Lightning's `__init__` sets, for a profiler that was made before Lightning was imported.
    _output_file = _write_stream = None


class AnyProfiler(_Base):
    """A base class that gains the `Profiler` of each of Lightning's two packages when that package is imported."""


def is_lightning_imported() -> bool:
    return any(name in sys.modules for name in PACKAGE_NAMES)


def misconfiguration(message: str) -> ValueError:
    """A ValueError that is also a `MisconfigurationException`, as Lightning's profilers raise, if that is imported."""
    modules = (sys.modules.get(f"{name}.utilities.exceptions") for name in PACKAGE_NAMES)
    bases = [each.MisconfigurationException for each in modules if each is not None]
    members = {"__reduce__": lambda _: (misconfiguration, (message,))}  # pickle cannot find this class by its name
    error: ValueError = type("MisconfigurationError", (*bases, ValueError), members)(message)
    return error


def _derive_from(module: Any) -> None:
    AnyProfiler.__bases__ += (module.Profiler,)


imports.after_import({f"{name}.{PROFILER_MODULE}": _derive_from for name in PACKAGE_NAMES})
