import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from lowshot import LowShotClassifier
from lowshot.cli import run

NAMES = np.array(["NA", "null", "007", "čáp", "=1+1", "a,b", 'say "hi"', "-1", "few", "single"])


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


@pytest.fixture(autouse=True)
def _folder(data, classes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = data.y < 8
    np.savez("base.npz", features=data.x[base], labels=NAMES[data.y[base]])
    np.savez_compressed("new.npz", Features=data.x[~base], Labels=NAMES[data.y[~base]].astype("S"))
    np.savez("queries.npz", features=data.queries)
    np.savez("all.npz", features=data.queries, labels=NAMES[data.truth])
    Path("base.txt").write_text("\n".join(NAMES[:6]), "utf-8")


def lowshot(line):
    return run(line.split())


def test_fit_add_predict(data, capsys):
    assert lowshot("fit base.npz -o model --method cpaan --episodes 10") == 0
    assert lowshot("add model new.npz -o model") == 0
    assert lowshot("predict model queries.npz -o out.csv") == 0
    assert "10 classes, 2 of them new" in capsys.readouterr().out
    assert not Path("model.checkpoint").exists()

    with Path("out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    items, labels, probabilities = zip(*rows, strict=True)
    model = LowShotClassifier.load("model")
    assert header == ["item", "label", "probability"]
    assert items == tuple(map(str, range(300)))
    assert labels == tuple("'=1+1" if label == "=1+1" else label for label in model.predict(data.queries))
    assert set(labels) > {"'=1+1", "-1", "a,b", "007", "few"}
    np.testing.assert_allclose(np.array(probabilities, float), model.predict_proba(data.queries).max(1), atol=1e-6)


def test_evaluate_prints_and_saves_the_same_figures(capsys):
    assert (
        lowshot(
            "evaluate all.npz --base-classes base.txt --methods prototypes,covariance-prior --shots 1,3 --json r.json"
        )
        == 0
    )
    saved, printed = json.loads(Path("r.json").read_text()), capsys.readouterr().out
    assert sorted(saved["protocol"]["novel_classes"]) == sorted(NAMES[6:])
    rows = [row for row in saved["results"] if row["metric"] == "novel top-1"]
    assert len(rows) == 4
    assert all(f"{row['accuracy']:.1f} ± {row['margin']:.1f}" in printed for row in rows)


def test_demo_prints_the_baseline_and_draws(capsys):
    assert lowshot("demo --episodes 5") == 0
    assert {"prototypes", "cpaan"} < set(capsys.readouterr().out.split())
    assert imread("lowshot-demo.png").std() > 0.1


def test_info(capsys):
    assert lowshot("info --json") == 0
    assert json.loads(capsys.readouterr().out)["backends"]["covariance_distance"]["cpu"] == "native"
    assert lowshot("info") == 0
    assert "prototype_topk" in capsys.readouterr().out


def test_help_loads_no_heavy_library():
    code = "import sys; from lowshot.cli import run; run(['fit', '--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--method" in loaded
    assert not {"torch", "numpy", "sklearn"} & set(loaded)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.npz -o out", "missing.npz: No such file"),
        ("fit . -o out", "holds no images, only all.npz"),
        ("fit cut.npz -o out", "cut.npz: is damaged, or holds no features"),
        ("fit queries.npz -o out", "queries.npz: has no array or column called 'labels'"),
        ("fit nan.npz -o out", "nan.npz: feature row 17 is NaN"),
        ("fit pickled.npz -o out", "pickled.npz: 'labels' holds"),
        ("fit base.npz", "--output"),
        ("predict model queries.npz -o sorted/", "sorted/: is a folder"),
        ("fit base.npz -o base.npz", "choose another name"),
        ("fit base.npz -o nowhere/out", "folder nowhere does not exist"),
        ("fit base.npz -o out --method svm", "method must be one of"),
        ("fit base.npz -o out --seed many", "--seed"),
        ("fit base.npz -o out --device tpu", "device must be"),
        ("fit base.npz -o out --method cpaan --checkpoint base.txt", "base.txt: not a lowshot checkpoint"),
        ("fit new.npz -o out --method cpaan", "needs 2 with 10 or more rows"),
        ("add model narrow.npz -o model", "narrow.npz: X has 3 features, but LowShotClassifier is expecting 16"),
        ("predict missing queries.npz -o out", "missing: no such file"),
        ("predict queries.npz model -o out", "queries.npz: not a lowshot model"),
        ("predict model queries.npz -o model", "choose another name"),
        ("evaluate all.npz --shots 1,x", "--shots must be"),
        (
            "evaluate all.npz --shots 30 --base-classes base.txt",
            "has 30 rows, but needs 31 to learn from and to test on",
        ),
        ("evaluate new.npz --base-classes base.txt", "base.txt: line 1 names 'NA'"),
        ("evaluate all.npz --methods cpaan,svm --json out", "got 'svm'"),
        ("train", "train"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(line, message, data, capsys):
    LowShotClassifier("prototypes").fit(data.x, NAMES[data.y]).save("model")
    Path("cut.npz").write_bytes(Path("base.npz").read_bytes()[:999])
    np.savez("nan.npz", features=np.where(np.arange(326)[:, None] == 17, np.nan, data.x), labels=data.y)
    np.savez("pickled.npz", features=data.x[:1], labels=np.array([Bomb()]))
    np.savez("narrow.npz", features=data.x[:, :3], labels=NAMES[data.y])
    before = {path: path.read_bytes() for path in Path().iterdir()}

    assert lowshot(line) != 0
    (shown,) = capsys.readouterr().err.splitlines()
    assert message in shown
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
