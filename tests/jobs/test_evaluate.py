import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lowshot import InputError, embed, evaluate
from lowshot.cli import run

COLUMNS = [f"band_{number}" for number in range(16)]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows(classes):
    return classes([20] * 8)


def table(x, y):
    return pd.DataFrame(x, columns=COLUMNS).assign(label=y)


def test_the_command_prints_and_writes_what_python_gives(rows, capsys):
    x, y = rows
    np.save("features.npy", x)
    np.save("labels.npy", y)
    Path("base.txt").write_text("0\n1\n2\n3")
    options = "--base-classes base.txt --methods prototypes,simpleshot --ways 3 --tasks 9 --seed 4 -q"
    outputs = "--json r.json --keep-draws --export r.md --export r.tex --export r.csv"
    assert run(f"evaluate features.npy --labels labels.npy {options} {outputs}".split()) == 0

    options = {"base_classes": range(4), "ways": 3, "tasks": np.int64(9), "seed": 4, "keep_draws": True}
    results = evaluate(features=x, labels=y, methods=["prototypes", "simpleshot"], json_file="own.json", **options)
    assert capsys.readouterr().out.startswith(f"{results}\nWrote r.md")
    assert json.loads(Path("r.json").read_text()) == json.loads(Path("own.json").read_text()) == results.to_json()
    for name, text in (("r.md", results.to_markdown()), ("r.tex", results.to_latex()), ("r.csv", results.to_csv())):
        assert Path(name).read_bytes().decode() == text


def test_images_are_embedded_and_their_files_are_kept(photo_folder, backbone_file):
    options = {"base_classes": [], "ways": 3, "shots": 2, "queries": 3, "tasks": 2, "keep_draws": True}
    results = evaluate(photo_folder, backbone=backbone_file, **options)
    assert results.to_json() == evaluate(embed(photo_folder, backbone_file), **options).to_json()
    for label, support, queries in zip(*results.draws(2)[0], strict=True):
        files = {photo_folder / item for item in support + queries}
        assert files == set((photo_folder / str(label)).iterdir())


def test_small_classes_are_named_before_any_image_is_embedded(photo_folder):
    with pytest.raises(InputError, match="has 5 rows, but needs 20"):
        evaluate(photo_folder, backbone="no-such-backbone", ways=3)


def test_features_of_another_origin_are_refused(photo_folder, backbone_file):
    data = embed(photo_folder, backbone_file)
    replace(data, origin=data.origin | {"name": "another"}).save("other.npz")
    with pytest.raises(InputError, match=r"the test data: .*another"):
        evaluate(photo_folder, backbone=backbone_file, test="other.npz")


def test_kept_queries_are_items_of_the_test_data(rows, classes):
    queries, truth = classes([4] * 8, seed=1)
    for protocol in ({"trials": 1}, {"ways": 2, "queries": 4, "tasks": 1}):
        results = evaluate(*rows, "prototypes", test=(queries, truth), shots=1, keep_draws=True, **protocol)
        for label, support, asked in zip(*results.draws(1)[0], strict=True):
            assert (rows[1][support] == label).all()
            assert sorted(asked) == np.flatnonzero(truth == label).tolist()


def test_labels_are_matched_across_data_test_data_and_class_lists(rows, classes):
    x, y = rows
    queries, truth = classes([5] * 8, seed=1)
    options = {"methods": "prototypes", "shots": 1, "trials": 1}
    expected = evaluate(x, y, test=(queries, truth), base_classes=[6, 7], **options).records()

    composed = np.array([f"h\u00e9ron {number}" for number in range(8)])
    decomposed = np.array([f"he\u0301ron {number} " for number in range(8)])
    Path("base.txt").write_text("\n".join(decomposed[6:]), "utf-8")
    for base in ("base.txt", decomposed[6:]):
        results = evaluate(x, composed[y], test=(queries, decomposed[truth]), base_classes=base, **options)
        assert results.records() == expected

    table(queries, truth.astype(float)).to_csv("test.csv", index=False)
    assert evaluate(x, y.astype(str), test="test.csv", base_classes=["6", "7"], **options).records() == expected
    with pytest.raises(InputError, match=r"the test data: .* like 0, but these are like 'héron"):
        evaluate(x, y, test=(queries, composed[truth]))


def test_columns_are_matched_by_name(rows, classes):
    queries, truth = classes([5] * 8, seed=1)
    options = {"methods": "prototypes", "shots": 1, "trials": 1}
    expected = evaluate(*rows, test=(queries, truth), **options).records()
    table(*rows).rename(columns={"label": "kind"}).assign(batch=1).to_csv("data.csv", index=False)
    test = table(queries, truth).rename(columns={"label": "kind"}).assign(batch=2)
    test.iloc[:, ::-1].to_csv("test.csv", index=False)
    options |= {"label_column": "kind", "ignore_columns": "batch"}
    results = evaluate("data.csv", test="test.csv", **options)
    assert results.records() == expected
    assert results.notes == ["Columns left out: batch."]

    test.rename(columns={"band_3": "other"}).to_csv("test.csv", index=False)
    with pytest.raises(InputError, match=r"test\.csv: .*band_3"):
        evaluate("data.csv", test="test.csv", **options)


def test_classes_that_are_left_out_are_named(classes):
    results = evaluate(*classes([20] * 6 + [2]), "prototypes", min_rows=6, trials=1)
    assert results.notes == ["Left out, with fewer than 6 rows: 6."]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"export": "data.csv"}, "choose another name"),
        ({"export": "test.csv"}, "choose another name"),
        ({"json_file": "base.txt"}, "choose another name"),
        ({"json_file": "out.md", "export": ["out.md"]}, "choose another name"),
        ({"export": "out.xlsx"}, r"must end in one of \.md, \.tex, \.csv"),
    ],
)
def test_no_output_replaces_an_input_or_another_output(outputs, message, rows):
    table(*rows).to_csv("data.csv", index=False)
    table(*rows).to_csv("test.csv", index=False)
    Path("base.txt").write_text("0\n1")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=message):
        evaluate("data.csv", test="test.csv", base_classes="base.txt", **outputs)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_no_output_replaces_a_label_list_that_a_folder_led_to(photo_folder):
    Path("set").mkdir()
    photo_folder.rename("set/images")
    files = sorted(Path("set/images").glob("*/*"))
    for file in files:
        file.rename(Path("set/images", file.name))
    lines = ["filename,label", *(f"{file.name},{file.parent.name}" for file in files)]
    Path("set/labels.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="choose another name"):
        evaluate("set", export="set/labels.csv", backbone="no-such-backbone")


@pytest.mark.parametrize("ways", [None, 3])
def test_the_callers_torch_state_changes_no_result(ways, rows):
    def records():
        methods = ["covariance-prior", "matching:episodes=2"]
        return evaluate(*rows, methods, base_classes=range(5), shots=1, trials=1, ways=ways, tasks=5).records()

    expected = records()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            assert records() == expected
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
