import csv
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lowshot import InputError, LowShotClassifier
from lowshot.cli import run
from lowshot.model import editing


@pytest.fixture(autouse=True)
def _folder(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("train.npz", features=data.x, labels=data.y)
    np.savez("test.npz", features=data.queries, labels=data.truth)
    LowShotClassifier("covariance-prior").fit(data.x, data.y).save("model")


def lowshot(line):
    return run(line.split())


def described(capsys, model="model"):
    capsys.readouterr()
    assert lowshot(f"info {model} --json") == 0
    return json.loads(capsys.readouterr().out)


def counts(capsys):
    return {entry["label"]: entry["examples"] for entry in described(capsys)["classes"]}


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_rename_merge_and_remove(data, capsys):
    np.save("one.npy", data.x[data.y == 0][:1])
    for line in ("rename model 9 90", "rename model 8 7", "remove model 1 2", "remove model --examples one.npy"):
        assert lowshot(f"{line} -o model") == 0
    assert counts(capsys) == {0: 39, 3: 40, 4: 40, 5: 40, 6: 40, 7: 45, 90: 1}
    assert lowshot("info model") == 0
    assert "1  few-shot  90" in capsys.readouterr().out


def test_unlabelled_data_comes_and_goes(capsys):
    assert lowshot("fit train.npz --unlabelled test.npz -o fitted") == 0
    assert lowshot("add model --unlabelled test.npz -o model") == 0
    assert lowshot("export model -o small") == 0
    assert [described(capsys, name)["unlabelled_rows"] for name in ("fitted", "model", "small")] == [300, 300, 0]
    assert described(capsys, "small")["kept_rows"] == 0
    assert sum(counts(capsys).values()) == 326
    assert lowshot("remove model --unlabelled -o model") == 0
    assert described(capsys)["unlabelled_rows"] == 0


def test_score_suggest_and_unknown_agree_with_python(data, capsys):
    model = LowShotClassifier.load("model")
    assert lowshot("score model test.npz") == 0
    shown = capsys.readouterr().out
    assert f"Accuracy {model.score('test.npz'):.1%} on 300" in shown
    assert f"{(model.predict(data.queries[data.truth == 8]) == 8).sum():8}       30  8" in shown
    assert lowshot("suggest model test.npz --count 4 -o next.csv") == 0
    assert [int(row["item"]) for row in rows_of("next.csv")] == model.suggest(data.queries, 4).tolist()
    assert lowshot("predict model test.npz --accept 0.5 -o out.csv") == 0
    rows = rows_of("out.csv")
    assert [row["label"] != "unknown" for row in rows] == model.is_known(data.queries, 0.5).tolist()
    np.testing.assert_allclose([float(row["novelty"]) for row in rows], model.novelty(data.queries), atol=1e-6)


def test_fit_says_what_it_used_and_what_it_doubts(classes, capsys):
    x, y = classes([20] * 3, dimensions=4, separation=9)
    y[7] = (y[7] + 1) % 3
    table = pd.DataFrame(x, columns=list("abcd")).assign(Outcome=y, ward=3)
    table.to_csv("table.csv", index=False)
    assert lowshot("fit table.csv --label-column Outcome --ignore-columns ward -o model") == 0
    shown = capsys.readouterr().out
    for text in ("4 columns, a, b, c, d", "column Outcome", "left out: ward", "best simple baseline", "accept 90%"):
        assert text in shown
    assert "misfiled:\n  row 7:" in shown
    assert lowshot("predict model table.csv -o out.csv") == 0
    assert sum(int(row["label"]) != label for row, label in zip(rows_of("out.csv"), y, strict=True)) == 1


def test_two_adds_at_once_are_both_kept(data, monkeypatch, capsys):
    add, both_have_read = editing.add, threading.Barrier(2)

    def slow_add(*arguments):
        # Without a lock, both get here with the old model.
        with pytest.raises(threading.BrokenBarrierError):
            both_have_read.wait(0.5)
        return add(*arguments)

    monkeypatch.setattr(editing, "add", slow_add)
    for number in (0, 1):
        np.save(f"{number}.npy", data.queries[[number]])
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lowshot, (f"add model {n}.npy --label 2{n} -o model" for n in (0, 1)))) == [0, 0]
    assert {20, 21} < set(counts(capsys))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("remove model -o model", "name the classes"),
        ("remove model 77 -o model", "label 77 is not one"),
        ("rename model 1 one -o model", "are like 'one'"),
        ("add model -o model", "give DATA"),
        ("add model --unlabelled test.npz -o test.npz", "choose another name"),
        ("export model -o model", "choose another name"),
        ("predict model test.npz -o out.xlsx", "would be a .csv file, and not .xlsx"),
        ("export model -o app.onnx", "would be a .safetensors file, and not .onnx"),
        ("fit train.npz -o model.PKL", "and not .PKL"),
        ("fit train.npz -o out --report report.pdf", "would be a .html file"),
        ("fit train.npz -o out --unlabelled missing", "missing: No such file"),
        ("predict model test.npz --accept 90", "accept must be"),
        ("fit train.npz --method logistic --unlabelled test.npz -o out", "cannot learn from unlabelled"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(line, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert lowshot(line) == 1
    (shown,) = capsys.readouterr().err.splitlines()
    assert message in shown
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_predict_imports_only_what_it_uses(data):
    np.savetxt("row.csv", data.queries[:1], delimiter=",")
    code = "import sys; from lowshot.cli import run; [run(['predict', 'model', d]) for d in sys.argv[1:]]"
    code += "; print(*sys.modules)"
    command = [sys.executable, "-c", code, "test.npz", "row.csv"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert shown.count("item,label,probability") == 2
    assert not {"sklearn", "scipy", "pandas", "matplotlib", "timm", "PIL", "torch._dynamo", "sympy"} & set(shown)


def test_a_terminal_that_cannot_show_a_class_name_gets_an_escape(data):
    LowShotClassifier("prototypes").fit(data.x, np.where(data.y == 0, "zoë", "ann")).save("model")
    command = [sys.executable, "-m", "lowshot", "info", "model"]
    shown = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert rb"zo\xeb" in shown.stdout


def test_fit_and_add_tell_of_near_copies_and_unlabelled_rows(embeddings, capsys):
    x, y = embeddings([3] * 4)
    np.savez("bursts.npz", features=np.concatenate([x, x[:2] * 1.01]), labels=[*y, 0, 0])
    np.savez("more.npz", features=x[5:6] * 1.01, labels=[1])
    np.save("unsorted.npy", embeddings([10] * 4, seed=1)[0])
    assert lowshot("fit bursts.npz --unlabelled unsorted.npy -o model") == 0
    shown = capsys.readouterr().out
    assert "Found 2 near copies" in shown
    assert "40 unlabelled examples adjusted 4 of the 4 classes" in shown
    assert lowshot("add model more.npz -o model") == 0
    shown = capsys.readouterr().out
    assert "Found 3 near copies" in shown
    assert "40 unlabelled examples adjusted" in shown


def test_python_gives_all_that_the_commands_print(data, capsys):
    assert lowshot("fit train.npz -o model --report command.html") == 0
    model = LowShotClassifier().fit(data.x, data.y)
    summary = model.summary(data.x, data.y)
    assert capsys.readouterr().out.startswith(f"{summary}\nWrote model")
    summary.write_report("python.html", "Classifier for train.npz")
    assert Path("python.html").read_text() == Path("command.html").read_text()

    assert described(capsys) == model.describe()
    assert lowshot("score model test.npz") == 0
    scores = model.score_by_class(data.queries, data.truth)
    assert capsys.readouterr().out == f"{scores}\n"
    assert scores.accuracy == pytest.approx(model.score(data.queries, data.truth))

    assert lowshot("predict model test.npz --top 2 --unknown -o command.csv") == 0
    model.write_predictions(data.queries, "python.csv", top=2, accept=0.9)
    assert Path("python.csv").read_text() == Path("command.csv").read_text()
    assert list(rows_of("python.csv")[0]) == ["item", "label", "probability", "label_2", "probability_2", "novelty"]


def test_a_summary_of_other_data_is_refused(data):
    model = LowShotClassifier().fit(data.x, data.y)
    for x, y in ((data.queries, data.truth), (data.x, data.y[::-1])):
        with pytest.raises(InputError, match="the very data"):
            model.summary(x, y)
    with pytest.raises(InputError, match="a loaded model"):
        LowShotClassifier.load("model").summary(data.x, data.y)
