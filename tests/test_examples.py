"""Every example runs at a small size and draws its picture."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("[!_]*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_draws_a_picture(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script), "--quick", "--output", str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    assert any(picture.stat().st_size > 5000 for picture in tmp_path.glob("*.png"))
