import sys
from collections import UserList
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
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


def days():
    files = {f"day{row % 2}/{name}.jpg": label for row, (name, label) in enumerate(PETS.items())}
    touch(*files)
    return files


def write_labels(path, header, files):
    Path(path).write_text("\n".join([header, *(f"{name},{label}" for name, label in files.items())]))


def test_metadata_outranks_folders():
    expected = days()
    write_labels("metadata.csv", "file_name,label", expected)
    assert found(".") == expected


@pytest.mark.parametrize(("name", "column"), [("metadata.csv", "species"), ("truth.csv", "label")])
def test_a_list_that_may_outrank_folders_is_named(name, column):
    expected = days()
    write_labels(name, f"file_name,{column}", expected)
    with pytest.raises(InputError, match=f"the folders and column '{column}' of {name} .* --label-column"):
        found(".")
    assert found(".", label_column=column) == expected


@pytest.mark.parametrize(
    ("name", "column", "cells"),
    [("metadata.csv", "caption", "wxyz"), ("split.csv", "split", "abab"), ("numbers.csv", "label", "0011")],
)
def test_class_folders_keep_their_names_beside_other_lists(name, column, cells):
    expected = pets("{label}/{name}.jpg")
    write_labels(name, f"file_name,{column}", dict(zip(expected, cells, strict=True)))
    assert found(".") == expected


def test_each_part_of_a_set_may_have_its_metadata():
    expected = pets("set/train/{name}.jpg") | pets("set/test/{name}.HIF")
    write_list("set/train/metadata.csv", "file_name,label", "{name}.jpg,{label}")
    write_list("set/test/metadata.jsonl", None, '{{"file_name": "{name}.HIF", "label": "{label}"}}')
    assert found("set") == expected
    images = open_data("set")
    assert (images.items[0], images.notes) == ("test/a1.HIF", [])
    assert len(found("set/test/metadata.jsonl")) == 4


@pytest.mark.parametrize("top", ["", "train/"])
def test_a_folder_that_starts_with_an_underscore_has_no_labels(top):
    expected = pets(top + "{label}/{name}.jpg")
    touch("_unlabeled/1.jpg", f"{top}cat/_doubtful/2.jpg")
    assert found(".") == expected
    assert len(open_data(".")) == 6
    assert open_data("_unlabeled").labels is None


@pytest.mark.parametrize(("name", "classes"), [("_classes.csv", "c1 c2 target"), ("train.csv", "red green blue")])
def test_a_column_for_each_class(name, classes):
    pets("{name}.jpg")
    first, second, third = classes.split()
    text = f"filename, {first}, {second}, {third}\na1.jpg, 1, 0, 0\nb2.jpg, 0, 1, 0\nc3.jpg, 0, 0, 1\n"
    Path(name).write_text(text + "d4.jpg, 0, 0, 0\n")
    assert found(".") == found(name) == {"a1.jpg": first, "b2.jpg": second, "c3.jpg": third}
    Path(name).write_text(text + "d4.jpg, 1, 0, 1\n")
    with pytest.raises(InputError, match=f"line 5, has several classes, {first}, {third}"):
        found(".")
    assert len(open_data(name)) == 4


def test_images_that_are_stored_in_a_table():
    stored = [{"bytes": b"GIF", "path": "a.gif"}, {"bytes": None, "path": "b.gif"}]
    for cells, sources in ((stored, [b"GIF", Path("b.gif")]), ([b"GIF", b"PNG"], [b"GIF", b"PNG"])):
        table = pa.table({"image": cells, "width": [3, 4], "label": [1, 0]})
        pyarrow.parquet.write_table(table, "t.parquet")
        for source in (table, table.to_pandas(), "t.parquet"):
            images = open_images(source, need_labels=True)
            assert (images.sources, images.labels.tolist()) == (sources, [1, 0])


def test_a_hugging_face_data_set_is_taken_as_arrow(monkeypatch):
    class HubDataset:
        def with_format(self, name):
            return {"arrow": pa.table({"img": [{"bytes": b"GIF", "path": None}], "label": [3]})}[name]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=HubDataset, DatasetDict=dict))
    assert open_images(HubDataset(), need_labels=True).sources == [b"GIF"]
    with pytest.raises(InputError, match="splits train, test; give one"):
        open_data({"train": HubDataset(), "test": HubDataset()})
    # One of its columns is a sequence that is no list.
    assert len(open_images(UserList([Image.fromarray(PHOTO)] * 2))) == 2


@pytest.mark.parametrize("folder", ["/data/upload/1/", "C:\\Users\\ann\\"])
def test_a_path_from_another_machine_is_found_by_a_unique_name(folder):
    expected = pets("{name}.png")
    write_list("list.csv", "image,label,lead_time", folder + "{name}.png,{label},1.{row}")
    assert found("list.csv") == found(".") == expected
    Path("list.csv").write_text("image,label\n/data/upload/1/a1.png,cat\n/data/upload/2/a1.png,dog")
    with pytest.raises(InputError, match=r"could both be a1\.png"):
        found("list.csv")


def test_a_path_that_exists_is_not_traded_for_a_file_of_the_same_name():
    expected = pets("new/{name}.png")
    pets("images/{name}.png")
    write_list("list.csv", "image,label", "new/{name}.png,{label}")
    assert found("list.csv") == expected


def test_an_archive_must_be_unpacked():
    touch("photos.zip")
    with pytest.raises(InputError, match="unpack it"):
        open_data("photos.zip")


@pytest.mark.parametrize("guess", ["cat,0.51", ","])
def test_suggestions_go_back_in_once_they_have_labels(guess):
    touch("pile/a.jpg", "pile/-b.jpg", "pile/c.jpg")
    text = "item,label,guess,probability\na.jpg,{},{guess}\n'-b.jpg,{},{guess}\nc.jpg,,{guess}\n"
    Path("pile/next.csv").write_text(text.format("", "", guess=guess))
    with pytest.raises(InputError, match="no labels yet: column 'label' is empty"):
        found("pile/next.csv")
    Path("pile/next.csv").write_text(text.format("dog", "'+ve", guess=guess))
    assert found("pile/next.csv") == {"pile/a.jpg": "dog", "pile/-b.jpg": "+ve"}
    assert open_data("pile/next.csv", need_labels=True).notes == ["Left out, for lack of a class: c.jpg"]
    assert open_data("pile").labels is None
