import re
import runpy
from pathlib import Path

import numpy as np
from matplotlib.image import imread

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


def test_spiral(tmp_path):
    example("spiral")["main"](tmp_path / "spiral.png", 5)
    assert imread(tmp_path / "spiral.png").std() > 0.05


def test_ops_in_a_loop():
    found = example("ops_in_a_loop")
    assert found["loss"] < np.log(10) / 2  # half that of guessing
    assert found["accuracy"] > 0.5


def test_photos(photo_folder, backbone_file, capsys):
    example("photos")["main"](photo_folder, photo_folder / "1", backbone_file)
    assert capsys.readouterr().out.count(".png: 1 (") >= 4


def test_text(capsys):
    example("text")["main"](20)
    assert float(re.search(r"cpaan.*: (\S+)", capsys.readouterr().out)[1]) > 40


def test_ablation(pictures, tmp_path, capsys):
    images, labels = pictures([21] * 13, noise=200)
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    for name, classes in (("train", range(6)), ("val", range(6, 8)), ("test", range(8, 13))):
        (tmp_path / name).write_text("\n".join(map(str, classes)))
    example("ablation")["main"](*(tmp_path / name for name in ("images.npz", "train", "val", "test")), steps=1, seeds=1)
    assert re.findall(r"^\| ([a-z]+) \| \d", capsys.readouterr().out, re.M) == [
        "plain",
        "penalty",
        "augmentation",
        "both",
    ]


def test_the_manuals_whole_programs_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    programs = re.findall(r"```python\n(from sklearn.*?)```", pages, re.S)
    assert len(programs) >= 3
    for program in programs:
        exec(program, {})
        assert capsys.readouterr().out
