import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lowshot import InputError, LowShotClassifier, embed
from lowshot.cli import run
from lowshot.io.sources import open_data

NAMES = ["007", "NA", "<script>", "=1+1", "čáp"]


@pytest.fixture(autouse=True)
def photos(pictures, backbone_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(backbone_file, "net")
    images, labels = pictures([12, 12, 12, 5, 1])
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Path("photos", NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("photos", NAMES[label], f"{number:02}.png"))
    return images, np.array(NAMES)[labels]


def lowshot(line):
    return run(line.split())


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_from_photos_to_predictions(photos, capsys):
    Path("photos/empty").mkdir()
    whole = Path("photos/007/00.png").read_bytes()
    junk = {
        "._x.jpg": b"x",
        ".DS_Store": b"x",
        "Thumbs.db": b"x",
        "half.png": whole[:200],
        "none.jpg": b"",
        "copy.PNG": whole,
    }
    for name, content in junk.items():
        Path("photos/NA", name).write_bytes(content)
    assert lowshot("fit photos -o model --backbone net --report report.html") == 0
    out, err = capsys.readouterr()
    assert "Examples: čáp 1, =1+1 5, 007 12, <script> 12, NA 13" in out
    assert "007/00.png (007) = NA/copy.PNG (NA)" in out
    assert "The best simple baseline" in out
    assert [line.split(":")[1].strip() for line in err.splitlines()] == ["empty", "NA/half.png", "NA/none.jpg"]
    assert "<script>" not in Path("report.html").read_text()
    assert "data:image/jpeg" in Path("report.html").read_text()

    Path("net").unlink()  # the model holds it
    assert lowshot("predict model photos -o out.csv --top 2") == 0
    rows = rows_of("out.csv")
    assert list(rows[0]) == ["item", "label", "probability", "label_2", "probability_2"]
    assert [row["item"] for row in rows if not row["label"]] == ["NA/half.png", "NA/none.jpg"]
    assert np.mean([row["item"].startswith(row["label"] + "/") for row in rows]) > 0.8
    assert "'=1+1" in {row["label"] for row in rows}
    with pytest.raises(InputError, match=r"half\.png"):
        LowShotClassifier.load("model").predict("photos")


def test_a_model_grows_from_one_photo(pictures, capsys):
    images, labels = pictures([0] * 5 + [4], seed=1)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{number}.JPG", quality=95)
    LowShotClassifier(backbone="net").fit("photos").save("model")
    shutil.rmtree("photos")
    assert lowshot("predict model . --unknown -o before.csv") == 0
    assert lowshot("add model 0.JPG --label 12 -o model") == 0
    assert lowshot("predict model . --unknown -o after.csv") == 0
    assert {row["label"] for row in rows_of("before.csv")} == {"unknown"}
    # `--unknown` is set to turn away a tenth of the known images.
    assert [row["label"] for row in rows_of("after.csv")].count("12") >= 3
    assert LowShotClassifier.load("model").predict(".").tolist() == ["12"] * 4
    assert LowShotClassifier.load("model").add_classes(["1.JPG"], ["NA"]).class_counts_.sum() == 42 + 2
    assert labels.tolist() == [5] * 4


def test_nested_folders_are_classes_and_a_link_back_up_ends():
    shutil.move("photos/NA", "photos/007/inner")
    Path("photos/007/inner/up").symlink_to("..")
    found = open_data("photos")
    assert len(found) == 42
    assert "007/inner" in found.labels


def test_embed_and_save_backbone_write_files_that_agree(photos, capsys):
    assert lowshot("save-backbone net -o copy") == 0
    assert lowshot("embed photos -o features.npz --backbone copy") == 0
    assert "Wrote features.npz: 42 images" in capsys.readouterr().out
    written, expected = open_data("features.npz"), embed("photos", "net")
    assert (expected.computed, written.origin, list(written.items)) == (0, expected.origin, expected.items)
    np.testing.assert_array_equal(written.features, expected.features)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit nothing -o out", "nothing: No such file"),
        ("fit hollow -o out", "hollow: holds no images"),
        ("fit photos/NA -o out", "has no labels"),
        ("fit photos -o out --backbone plain", "is a lowshot model, not a backbone"),
        ("fit photos -o out --backbone net --device cuda:99", "not available"),
        ("fit photos -o out --backbone net --report out", "choose another name"),
        ("fit missing.csv -o out --backbone net", "no image could be read; a.jpg: no such file"),
        ("predict plain photos -o out", "fitted to features"),
        ("add plain photos/NA/12.png -o out", "has no labels"),
        ("embed photos -o out", "must end in .npz"),
        ("save-backbone net -o net", "choose another name"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys):
    Path("hollow").mkdir()
    Path("missing.csv").write_text("a.jpg,cat\nb.jpg,dog")
    LowShotClassifier().fit([[0], [1]], ["a", "b"]).save("plain")
    assert lowshot(line) == 1
    (shown,) = capsys.readouterr().err.splitlines()
    assert message in shown
    assert not Path("out").exists()


def test_an_unlabelled_photo_is_removed_with_the_cache_off(pictures, monkeypatch, capsys):
    monkeypatch.setenv("LOWSHOT_CACHE", "off")
    Path("unsorted").mkdir()
    for number, pixels in enumerate(pictures([4] * 3, seed=1)[0]):
        Image.fromarray(pixels).save(f"unsorted/{number}.png")
    assert lowshot("fit photos --backbone net --unlabelled unsorted -o model") == 0
    assert lowshot("remove model --examples unsorted/3.png -o model") == 0
    assert "42 examples and 11 unlabelled ones" in capsys.readouterr().out


def test_suggestions_go_back_in_once_their_labels_are_filled_in(pictures, capsys):
    for folder in ("unsorted", "notes"):
        Path(folder).mkdir()
    for number, pixels in enumerate(pictures([2] * 6, seed=1)[0]):
        Image.fromarray(pixels).save(f"unsorted/{number}.png")
    assert lowshot("fit photos --backbone net -o model") == 0
    assert lowshot("suggest model unsorted --count 3 -o notes/next.csv") == 0
    assert lowshot("add model notes/next.csv -o model") == 1
    assert "has no labels yet" in capsys.readouterr().err
    Path("notes/next.csv").write_text(Path("notes/next.csv").read_text().replace(",,", ",new,", 2))
    assert lowshot("add model notes/next.csv -o model") == 0
    assert "1 of them new, with 44 examples" in capsys.readouterr().out
