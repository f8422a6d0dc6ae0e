"""Python imports this at start-up, but only under `lightning-prof run`, which puts this folder on PYTHONPATH."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
with contextlib.suppress(ImportError):  # the script may start another Python, which lacks the package
    from lightning_prof.inject.injection import install

    install()

# This file hides the environment's own sitecustomize, so that one runs from here.
_spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if os.path.abspath(p) != _here])
if _spec is not None and _spec.loader is not None:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
