"""The built package has all that it needs, away from the checkout."""

import shutil
from pathlib import Path

from synthetic import Script
from toys import ROOT, python


def test_a_wheel_has_its_assets_and_its_start_up_hook():
    Path("source").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    shutil.copytree(ROOT / "lightning_prof", "source/lightning_prof", ignore=shutil.ignore_patterns("__pycache__"))
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", "installed", "./source")
    Script().train().save("run")
    Path("which.py").write_text("import sys; print(sys.modules['lightning_prof.inject.injection'].__file__)")
    installed = {"PYTHONPATH": str(Path("installed").absolute())}
    python("-m", "lightning_prof", "report", "run", "--html", "page.html", **installed)
    assert "uPlot" in Path("page.html").read_text()
    assert python("-m", "lightning_prof", "run", "which.py", **installed).stdout.startswith(installed["PYTHONPATH"])
