import gzip
import pickle
import tracemalloc
import zipfile
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from lowshot import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.sources import open_data
from lowshot.io.text_files import read_class_list

X = (np.random.default_rng(0).integers(-999, 999, (12, 5)) / 8).astype(np.float32)
NUMBERS = np.repeat([7, 1000, -3], 4)
NAMES = np.repeat(["NA", "007", "čáp; a, b"], 4)


def read_labelled(path, labels=None):
    return open_data(path, labels, need_labels=True).labelled


def read_features(path):
    return open_data(path).features


def by_class(labels, convert=lambda row: row):
    groups = defaultdict(list)
    for label, row in zip(labels, X, strict=True):
        groups[label].append(convert(row))
    return groups


def hdf5(path, name):
    with h5py.File(path, "w") as file:
        file[name], file["all_labels"], file["count"] = np.pad(X, ((0, 5), (0, 0))), np.pad(NUMBERS, (0, 5)), [12]


def frame(labels, **columns):
    return pd.DataFrame(X).rename(columns=str).assign(Label=labels, **columns)


WRITERS = {
    "a.NPZ": lambda path: np.savez(path.open("wb"), X=X, y=NUMBERS),
    "a.pt": lambda path: torch.save({"features": torch.tensor(X), "labels": torch.tensor(NUMBERS)}, path),
    "pair.pth": lambda path: torch.save((torch.tensor(X, requires_grad=True), NUMBERS.tolist()), path),
    "classes.pt": lambda path: torch.save(dict(by_class(NUMBERS.tolist(), torch.tensor)), path),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"features": X, "labels": NUMBERS}, path),
    "a.hdf5": lambda path: hdf5(path, "all_feats"),
    "b.h5": lambda path: hdf5(path, "all_features"),
    **{f"{n}.plk": lambda path, n=n: path.write_bytes(pickle.dumps(by_class(NUMBERS), n)) for n in (2, 4, 5)},
    "wide.parquet": lambda path: frame(NUMBERS).set_axis(np.arange(12) ** 2).to_parquet(path),
    "lists.parquet": lambda path: pd.DataFrame({"size": 1, "embedding": list(X), "label": NUMBERS}).to_parquet(path),
    "a.parquet.gzip": lambda path: frame(NUMBERS).to_parquet(path, compression="gzip"),
    "arrays.pt": lambda path: torch.save({"features": X, "labels": NUMBERS}, path),
    "default.pt": lambda path: torch.save(by_class(NUMBERS), path),
    "legacy.pt": lambda path: torch.save((X, NUMBERS), path, _use_new_zipfile_serialization=False),
    "tensors.pkl": lambda path: path.write_bytes(pickle.dumps((torch.tensor(X.T).T, list(torch.tensor(NUMBERS))))),
    "rows.pkl": lambda path: path.write_bytes(pickle.dumps(by_class(NUMBERS, torch.tensor))),
    "parameter.pkl": lambda path: path.write_bytes(
        pickle.dumps({"X": torch.nn.Parameter(torch.tensor(X).double()), "y": NUMBERS})
    ),
    "commented.txt": lambda path: np.savetxt(path, np.c_[NUMBERS, X], header="Run 3\nlabel a b c d e"),
    "commented.csv": lambda path: np.savetxt(path, np.c_[X, NUMBERS], delimiter=",", header="a,b,c,d,e,label"),
    "aligned.txt": lambda path: np.savetxt(path, np.c_[NUMBERS, X], "%12.3f", header="label a b c d e"),
    "indexed.csv": lambda path: frame(NUMBERS, filename="a.jpg").to_csv(path),
    "savetxt.txt": lambda path: np.savetxt(path, np.c_[NUMBERS, X], header="label a b c d e", comments=""),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(name, tmp_path):
    WRITERS[name](tmp_path / name)
    features, labels = read_labelled(tmp_path / name)
    np.testing.assert_array_equal(features, X)
    assert labels.tolist() == NUMBERS.tolist()
    np.testing.assert_array_equal(read_features(tmp_path / name), X)


@pytest.mark.parametrize("name", WRITERS)
def test_half_a_binary_file_is_named(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(b"" if path.suffix in (".csv", ".txt") else path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=name):
        read_labelled(path)


def test_labels_may_be_in_a_file_of_their_own(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", NAMES)
    (tmp_path / "y.txt").write_text("Label\r\n" + "\r\n".join(NAMES) + "\r\n\r\n", "utf-8-sig")
    for name in ("y.npy", "y.txt"):
        assert read_labelled(tmp_path / "x.npy", tmp_path / name)[1].tolist() == NAMES.tolist()


@pytest.mark.parametrize("name", ["a.plk", "a.pt", "a.npy"])
def test_a_file_is_never_executed(name, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    with (tmp_path / name).open("wb") as stream:
        {"a.plk": pickle.dump, "a.pt": torch.save, "a.npy": lambda x, f: np.save(f, np.array(x))}[name](
            [Touch()], stream
        )
    with pytest.raises(InputError, match="loaded"):
        read_features(tmp_path / name)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("text", ["sea lion\n007", "\ufeff007\r\n\r\n sea lion \r\n007\r\n", "007\rsea lion\r"])
def test_class_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "base.txt").write_bytes(text.encode())
    assert read_class_list(tmp_path / "base.txt", np.array(["sea lion", "cat", "007"])).tolist() == ["007", "sea lion"]


@pytest.mark.parametrize(
    "line", ["{row},{name}", "{name};{row}", "{row}\t7", "{row} {name}", "s{row}x,{name}", "{row}.jpg {name}"]
)
def test_a_file_of_labels_with_two_columns_is_refused(line, tmp_path):
    names = np.repeat(["setosa", "virginica"], 6)
    (tmp_path / "y.csv").write_text("\n".join(line.format(row=row, name=name) for row, name in enumerate(names)))
    with pytest.raises(InputError, match=r"y\.csv: has more than one column"):
        read_labelled(X, tmp_path / "y.csv")


@pytest.mark.parametrize("names", [["class 1", "class 2"], ["tench, Tinca tinca", "sea lion, seal"], ["target", "no"]])
def test_names_with_spaces_and_commas_are_one_column(names, tmp_path):
    (tmp_path / "y.txt").write_text("\n".join(names * 6))
    assert read_labelled(X, tmp_path / "y.txt")[1].tolist() == names * 6


def test_a_class_list_is_matched_to_the_labels(tmp_path):
    (tmp_path / "base.txt").write_text("class\n7\n1000.0\n")
    assert read_class_list(tmp_path / "base.txt", NUMBERS.astype(float)).tolist() == [7, 1000]
    with pytest.raises(InputError, match="line 2 names '7'"):
        read_class_list(tmp_path / "base.txt", NAMES)


def test_the_true_cause_of_a_refusal_is_given(tmp_path):
    torch.save({"features": X, "when": Path()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"names pathlib\..*Path"):
        read_features(tmp_path / "a.pt")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress(frame(NUMBERS).to_parquet()))
    with pytest.raises(InputError, match="unpack it"):
        read_features(tmp_path / "a.parquet.gz")


def test_a_pickle_cannot_call_the_array_class(tmp_path):
    class RawMemory:
        def __reduce__(self):
            return np.ndarray, ((1,), "O", b"12345678")

    torch.save([RawMemory()], tmp_path / "a.pt")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([RawMemory()]))
    for name in ("a.pt", "a.pkl"):
        with pytest.raises(InputError, match="not loaded"):
            read_features(tmp_path / name)


@pytest.mark.parametrize(("name", "message"), [("features", "must have shape"), ("x", "would inflate")])
def test_a_huge_compressed_array_is_refused_before_it_is_inflated(name, message, tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(f"{name}.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (70, 1024, 1024)}
        )
        for _ in range(70):
            member.write(bytes(1 << 22))
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read_features(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7


def test_embedded_images_keep_their_names_and_origin(tmp_path):
    items = [f"{row}.jpg" for row in range(12)]
    digests = np.arange(12 * 32).astype(np.uint8).reshape(12, 32)
    labels = np.array(["", *NAMES[1:]])
    origin = {"name": "net", "size": 98}
    Dataset(torch.tensor(X), labels, items, origin=origin, digests=digests).save(tmp_path / "a.npz")
    data = open_data(tmp_path / "a.npz")
    assert (data.items, data.origin, data.labels_are_text) == (items, origin, True)
    np.testing.assert_array_equal(data.digests, digests)

    labelled = open_data(tmp_path / "a.npz", need_labels=True)
    assert (labelled.items, labelled.problems) == (items[1:], ["Left out, for lack of a class: 0.jpg"])
    np.testing.assert_array_equal(labelled.features, X[1:])
    np.testing.assert_array_equal(labelled.digests, digests[1:])


def test_faulty_labels_matter_only_if_they_are_needed(tmp_path):
    np.savez(tmp_path / "a.npz", features=X, labels=np.full(12, np.nan))
    assert open_data(tmp_path / "a.npz").labels is None
    assert read_labelled(tmp_path / "a.npz", NUMBERS)[1].tolist() == NUMBERS.tolist()
    with pytest.raises(InputError, match="row 0 holds nan"):
        read_labelled(tmp_path / "a.npz")


def test_ragged_labels_in_a_pickle_are_a_fault_of_the_labels_and_not_damage(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"features": X, "labels": [[1], [1, 2]] * 6}))
    assert open_data(tmp_path / "a.pkl").labels is None
    with pytest.raises(InputError, match=r"row 0 holds \[1\]"):
        read_labelled(tmp_path / "a.pkl")


@pytest.mark.parametrize(("name", "message"), [("features", "must have shape"), ("x", "would inflate")])
def test_a_huge_hdf5_array_is_refused_by_its_header(name, message, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(name, (70, 1024, 1024), "f4", compression="gzip")
    with pytest.raises(InputError, match=message):
        read_features(tmp_path / "a.h5")
