import pickle
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot import InputError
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


@given(
    separator=st.sampled_from(",;\t|"),
    comma=st.booleans(),
    header=st.sampled_from([True, False, [*"ABCDE", " CLASS "]]),
    index=st.booleans(),
    title=st.sampled_from(["", "Features, 2027\n\n", "sep=;\n", "Run 3{0}{0}{0}{0}{0}\n"]),
    blank=st.sampled_from(["", "\n", "{0}{0}{0}{0}{0}\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    quoting=st.sampled_from([0, 1]),
)
def test_tables_as_people_save_them(
    tmp_path_factory, separator, comma, header, index, title, blank, ending, encoding, quoting
):
    options = {"decimal": "," if comma and separator != "," else ".", "index": index and bool(header)}
    lines = frame(NAMES).to_csv(sep=separator, header=header, quoting=quoting, **options).splitlines(keepends=True)
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_text("".join([title, *lines[:4], blank, *lines[4:], blank]).format(separator), encoding, newline=ending)
    features, labels = read_labelled(path)
    np.testing.assert_array_equal(features, X)
    assert labels.tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n3,oops,y\n", "row 1 .* holds 'oops' in column 'b'"),
        ("a,b,label\n1,,x\n3,4,y\n", "row 0 is NaN in column 1"),
        ("a,b,label\n1,2,x\n3,4,\n", "row 1 .* has no label"),
        ("a,b,label\n1,2,x\n1,2,x\n3,4,5,y\n", "uneven"),
        ("a,b,label\n1,2\n1,2,x\n3,4,y\n", "uneven"),
        ("1,2,x\n1,oops,x\n3,4,y\n", "holds 'oops'"),
        ("1,NA,x\n1,2,x\n3,4,y\n", "holds 'NA'"),
        ("NA,NA,5,x\n1,2,3,x\n3,4,5,y\n", "holds 'NA'"),
        ("a,b,class,label\n1,2,3,4\n", "could both be the labels"),
        ("5,2,0\n3,4,1\n", "no array or column called"),
        ("a,b,label\n", "no rows of numbers"),
        ("a,b,label\n1,2,x".encode("utf-16"), "save it as UTF-8"),
        ("a,b,label\n1,2,é".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_faulty_table_is_named(text, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        read_labelled(tmp_path / "t.csv")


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
