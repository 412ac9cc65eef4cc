from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from lowshot import InputError
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.sources import open_data, open_images

PHOTO = np.random.default_rng(0).integers(256, size=(28, 30, 3), dtype=np.uint8)
PETS = {"a1": "cat", "b2": "cat", "c3": "dog", "d4": "dog"}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write_list(path, header, line):
    lines = [line.format(name=name, label=label, row=row) for row, (name, label) in enumerate(PETS.items())]
    Path(path).write_text("\n".join([header, *lines] if header else lines))


def found(source, **options):
    images = open_images(source, need_labels=True, table=TableOptions(**options))
    return dict(zip((path.as_posix() for path in images.sources), images.labels.tolist(), strict=True))


def pets(pattern):
    files = {pattern.format(name=name, label=label): label for name, label in PETS.items()}
    touch(*files)
    return files


@pytest.mark.parametrize("photo", [PHOTO, torch.tensor(PHOTO), PHOTO / 255, PHOTO.astype(np.uint16) * 16])
def test_one_photo_is_one_image_with_its_values_unchanged(photo):
    (source,) = open_images(photo).sources
    np.testing.assert_array_equal(source, np.asarray(photo), strict=True)


def test_stacks_of_images():
    assert open_images(PHOTO.transpose(2, 0, 1)).sources.shape == (3, 28, 30)
    channels_first = torch.tensor(PHOTO).permute(2, 0, 1)
    np.testing.assert_array_equal(open_images(channels_first[None]).sources[0], PHOTO)
    assert len(open_images(channels_first, [0, 1, 1])) == 3
    with pytest.raises(InputError, match="one colour image or three grey ones"):
        open_data(channels_first)
    with pytest.raises(InputError, match=r"shape \(rows, dimensions\)"):
        open_data(np.zeros((5, 7, 16)))


def test_images_of_any_kind_and_size_in_one_list():
    picture = Image.fromarray(PHOTO)
    given = [picture, bytearray(b"GIF"), PHOTO[:9, :, 0], torch.tensor(PHOTO).permute(2, 0, 1), "a.jpg"]
    images = open_images(given, list(torch.tensor([0, 1, 0, 1, 2])), need_labels=True)
    assert images.sources[0] is picture
    assert [images.sources[1], images.sources[2].shape, images.sources[4]] == [b"GIF", (9, 30), Path("a.jpg")]
    np.testing.assert_array_equal(images.sources[3], PHOTO)
    assert (images.items, images.labels.tolist()) == ([0, 1, 2, 3, "a.jpg"], [0, 1, 0, 1, 2])
    assert [len(open_images(one)) for one in (picture, b"GIF", iter([picture]), pd.Series(["a.jpg"]))] == [1] * 4
    with pytest.raises(InputError, match="image 1: must be a path"):
        open_data([picture, None])


@pytest.mark.parametrize("wrap", [list, pd.Series, lambda rows: pd.Series(map(list, rows)), torch.tensor])
def test_vectors_are_features(wrap):
    rows = np.arange(12.0).reshape(4, 3)
    given = list(torch.tensor(rows, requires_grad=True)) if wrap is torch.tensor else wrap(list(rows))
    np.testing.assert_array_equal(open_data(given).features, rows)


def test_a_flat_test_folder_has_no_class():
    expected = pets("train/{label}/{name}.jpg") | pets("valid/{label}/{name}.HEIF")
    touch("test/1.jpg", "to sort/2.jpg")
    assert found(".") == expected
    assert open_data(".", need_labels=True).notes == ["Left out, for lack of a class: test/1.jpg, to sort/2.jpg"]
    assert len(open_data(".")) == 10


@pytest.mark.parametrize("pattern", ["images/{label}/{name}.jpg", "train/train/{label}/{name}.jpg"])
def test_wrapping_folders_are_not_classes(pattern):
    assert pets(pattern) == found(".")


def test_train_is_a_class_only_among_other_classes():
    touch("a/train/1.jpg", "a/car/1.jpg", "b/train/1.jpg", "b/test/1.jpg")
    assert sorted(found("a").values()) == ["car", "train"]
    with pytest.raises(InputError, match="has no labels"):
        found("b")


@pytest.mark.parametrize(
    ("pattern", "header", "line"),
    [
        ("train/{name}.jpg", "file,label", "{name}.jpg,{label}"),
        ("train/{name}.png", "id,breed", "{name},{label}"),
        ("train_images/{name}.png", "image_id,label,width", "{name},{label},{row}"),
        ("train/{name}.png", None, "{name},{label}"),
        ("images/{name}", "file,label", "{name},{label}"),
        ("images/{label}/{name}.jpg", "file,label", "{name}.jpg,{label}"),
        ("images/n{label}/{name}.jpg", ",photo,kind", "{row},{name},{label}"),
        ("{name}.jpg", "file,name", "{name}.jpg,{label}"),
        ("images/{name}.jpg", "file,label,latitude,longitude", "{name}.jpg,{label},50.{row},14.{row}"),
    ],
)
def test_a_list_finds_its_images(pattern, header, line):
    expected = pets(pattern)
    write_list("train.csv", header, line)
    assert found("train.csv") == expected
    assert found(".") == expected


def test_a_sample_submission_and_earlier_predictions_are_not_trained_on():
    expected = pets("images/{name}.jpg")
    touch("images/new.jpg")
    write_list("train.csv", "file,label", "{name}.jpg,{label}")
    Path("sample_submission.csv").write_text("file,label\nnew.jpg,cat")
    Path("out.csv").write_text("item,label,probability\nnew.jpg,cat,0.5")
    Path("test.csv").write_text("file\nnew.jpg")
    assert found(".") == expected
    assert len(open_data(".")) == 5
    assert found("sample_submission.csv") == {"images/new.jpg": "cat"}


def test_lists_that_disagree_are_refused():
    expected = pets("images/{name}.jpg")
    write_list("all.csv", "file,label", "{name}.jpg,{label}")
    Path("part.csv").write_text("file,label\na1.jpg,cat")
    assert len(open_data(".")) == len(expected)
    Path("part.csv").write_text("file,label\na1.jpg,dog")
    with pytest.raises(InputError, match=r"all\.csv and part\.csv label the images differently"):
        found(".")
    assert open_data(".").files == [Path("all.csv"), Path("part.csv"), Path()]


def test_a_name_that_fits_two_files_is_refused():
    pets("train/{name}.jpg")
    touch("train/a1.png")
    write_list("train.csv", "id,label", "{name},{label}")
    with pytest.raises(InputError, match="'a1' could be"):
        found("train.csv")


def test_the_options_apply_to_lists_of_images():
    expected = pets("{name}.jpg")
    write_list("list.csv", "file,sex,breed", "{name}.jpg,F,{label}")
    with pytest.raises(InputError, match="--label-column"):
        found("list.csv")
    assert open_data("list.csv").labels is None
    assert found("list.csv", label_column="breed") == found(".", ignore_columns="sex") == expected
    assert found(pd.read_csv("list.csv"), label_column=-1) == expected
    images = open_data("list.csv", table=TableOptions("breed"))
    assert (images.label_column, images.ignored_columns, images.labels_are_text) == ("breed", ["sex"], True)


def test_features_beside_file_names_stay_features():
    pets("{name}.jpg")
    touch("cat.jpg", "dog.jpg", *(f"{name}.wav" for name in PETS))
    write_list("embedded.csv", "photo,f0,f1,f2,label", "{name}.jpg,0.5,1.5,{row}.5,{label}")
    write_list("sounds.csv", "file,pitch,kind", "{name}.wav,{row}.5,{label}")
    assert isinstance(open_data("embedded.csv", need_labels=True), Dataset)
    assert isinstance(open_data("sounds.csv", need_labels=True), Dataset)


def test_missing_photos_do_not_turn_their_coordinates_into_features():
    write_list("list.csv", "file,label,latitude,longitude", "{name}.jpg,{label},50.{row},14.{row}")
    with pytest.raises(InputError, match=r"'a1\.jpg', that are not there.* --ignore-columns"):
        open_data("list.csv", need_labels=True)
    assert open_data("list.csv", table=TableOptions(ignore_columns="file")).columns == ["latitude", "longitude"]
