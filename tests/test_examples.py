import runpy
from pathlib import Path

from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_spiral(tmp_path):
    runpy.run_path(EXAMPLES / "spiral.py")["main"](tmp_path / "spiral.png", 5)
    assert imread(tmp_path / "spiral.png").std() > 0.05
