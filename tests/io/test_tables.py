import bz2
import csv
import gzip
import io
import itertools
import re
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from lowshot import InputError, LowShotClassifier
from lowshot.io import text_files
from lowshot.io.dataset import TableOptions
from lowshot.io.readers import text_tables
from lowshot.io.sources import open_data

X = (np.random.default_rng(0).integers(-999, 999, (12, 5)) / 8).astype(np.float32)
NAMES = np.repeat(["NA", "007", "čáp; a, b"], 4)
FLOWERS = pd.DataFrame(X[:, :2], columns=["Petal Length", "width"]).assign(species=np.repeat(["a", "b", "c"], 4))


@pytest.fixture
def read_text(tmp_path):
    def read(text, need_labels=True, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_data(tmp_path / "t.csv", need_labels=need_labels, table=TableOptions(**options))

    return read


@pytest.fixture(params=["csv", "xlsx", "parquet", "jsonl", "pandas", "polars", "arrow"])
def read_frame(request, tmp_path):
    def read(frame, need_labels=True, **options):
        source = tmp_path / f"t.{request.param}"
        if request.param == "csv":
            frame.to_csv(source, index=False)
        elif request.param == "parquet":
            frame.to_parquet(source)
        elif request.param == "xlsx":
            frame.to_excel(source, index=False)
        elif request.param == "jsonl":
            frame.to_json(source, orient="records", lines=True)
        else:
            source = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "arrow": pa.table}[request.param](frame)
        return open_data(source, need_labels=need_labels, table=TableOptions(**options))

    return read


def random_table(rng):
    """The text of a table, its features and labels, and the options that describe it in full."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rows, width = pick(3, 5, 12, 70), pick(1, 2, 3, 5, 9)
    separator = pick(",", ";", "\t", "|", " ")
    is_whole = rng.random() < 0.25
    features = rng.integers(0, pick(5, 200), (rows, width)) if is_whole else rng.normal(size=(rows, width)).round(3)
    labels = rng.choice(pick(["cat", "dog"], ["sea lion", "a,b"], ["target", "NA", "x"], [0, 1, 7]), rows)
    header = pick(None, "words", "words", "counted", "wavelengths", "codes")
    names = {
        "words": "abcdefghi"[:width],
        "wavelengths": range(400, 400 + 10 * width, 10),
        "codes": rng.choice(np.arange(250, 5000), width, replace=False),
    }.get(header, range(width))
    mark = pick(".", ",") if separator in ";\t|" else "."
    table = [list(map(str, names)), *([str(value).replace(".", mark) for value in row] for row in features)]

    gap = pick(
        None, None, "blank line", "blank line" if separator == " " else "empty row", "empty cell", "n/a", "mostly empty"
    )
    gap_row = pick(1, 1, 2, rows)
    if gap in ("empty cell", "n/a"):
        table[gap_row][rng.integers(width)] = "n/a" if gap == "n/a" else ""
    elif gap == "mostly empty":
        table[gap_row] = [""] * width
    label_place = pick(0, width)
    label_name = pick("label", "Class", "target", "species")
    for row, label in zip(table, [label_name, *map(str, labels)], strict=True):
        row.insert(label_place, label)
    index = pick(None, None, "", "id", "sample_id", "idx")
    if index is not None:
        for row, number in zip(table, [index, *range(rows)], strict=True):
            row.insert(0, str(number))
    if gap in ("blank line", "empty row"):
        table.insert(gap_row, [""] * len(table[0]) if gap == "empty row" else [])

    text = io.StringIO()
    quoting = pick(csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    writer = csv.writer(text, delimiter=separator, lineterminator=pick("\n", "\r\n", "\r"), quoting=quoting)
    writer.writerows(table if header else table[1:])
    has_index = index is not None
    options = {"header": bool(header), "label_column": label_place + has_index, "ignore_columns": [0] * has_index}
    # If every number with a comma is like 1,234, nothing says whether that is a decimal mark.
    with_commas = [cell for row in table[1:61] for cell in row if re.fullmatch(r"-?\d+,\d+", cell)]
    if with_commas and all(re.fullmatch(r"-?[1-9],\d{3}", cell) for cell in with_commas):
        gap = "unclear commas"
    is_named = header == "words" and label_name != "species"
    return text.getvalue(), features.astype(np.float32), labels.tolist(), gap, is_named, options


@pytest.mark.parametrize("seed", range(3))
def test_a_random_table_gives_the_clean_result_or_a_refusal(seed, read_text):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        text, features, labels, gap, is_named, options = random_table(rng)
        is_clean = gap in (None, "blank line")
        # Without labels, nothing tells a column of numbered classes from a feature. The model's width then does.
        can_tell = isinstance(labels[0], str) or "label" in text or is_named
        for need_labels, stated in itertools.product([True, False], [{}, options]):
            if not (need_labels or stated or can_tell):
                continue
            try:
                data = read_text(text, need_labels, **stated)
            except InputError:
                assert not (is_clean and (is_named or stated)), text
                continue
            assert is_clean or (gap == "empty row" and need_labels), text
            np.testing.assert_array_equal(data.features, features, err_msg=text)
            assert not need_labels or data.labels.tolist() == labels, text


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("header", [True, False, [*"ABCDE", " CLASS "]])
def test_tables_as_people_save_them(separator, header, read_text):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(X).rename(columns=str).assign(Label=NAMES)
    for title in ("", "Features, 2027\n\n", "sep=;\n", "Run 3{0}{0}{0}{0}{0}\n", "# By hand, 2027\n"):
        for blank in ("", "\n", "  \n", "{0}{0}{0}{0}{0}\n"):
            decimal = rng.choice([".", ","]) if separator != "," else "."
            index = bool(header and rng.integers(2))
            text = frame.to_csv(
                sep=separator, header=header, quoting=int(rng.integers(2)), decimal=decimal, index=index
            )
            lines = text.splitlines(keepends=True)
            text = "".join([title, *lines[:4], blank, *lines[4:], blank]).format(separator)
            data = read_text(
                text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(["utf-8", "utf-8-sig"]))
            )
            np.testing.assert_array_equal(data.features, X)
            assert data.labels.tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n3,oops,y\n", "row 1 .* line 3, holds 'oops' in column 'b'"),
        ("a,b,label\n1,,x\n3,4,y\n", "row 0 .* holds nothing in column 'b'"),
        ("a,b,label\n1,nan,x\n3,4,y\n", "row 0 is NaN in column 1"),
        ("a,b,label\n1,2,x\n3,4,\n", "row 1 .* has no label"),
        ("a,b,label\n1,2,x\n1,2,x\n3,4,5,y\n", "uneven: line 4"),
        ("a,b,label\n1,2\n1,2,x\n3,4,y\n", "uneven: line 2"),
        ('a,b,label\n1,2,x\n1,2,"x\n3,4,y\n', "stray quote"),
        ('a,b,label\n1,2,x\n1,2,"\n3,4,"\n', "stray quote on line 3"),
        ('a,label\n"1,x', "stray quote"),
        ('a,label\n1,x\n2,"y', "stray quote on line 3"),
        ("1,2,x\n1,oops,x\n3,4,y\n", "holds 'oops'"),
        ("1,oops,x\n1,2,x\n3,4,y\n", "holds 'oops'"),
        ("1,n/a,z\n1,2,x\n3,4,y\n", "row 0 .* holds 'n/a'"),
        ("NA,NA,5,x\n1,2,3,x\n3,4,5,y\n", "holds 'NA'"),
        ("a\tb\tlabel\n1,200\t2\tx\n3\t4\ty\n", "'1,200' in column 'a' could be 1.200 or 1200"),
        ("a\tb\tlabel\n1,200\t2.5\tx\n3\t4.5\ty\n", "'1,200'"),
        ("a;b;label\n1,25;2,5;x\n1.200;4,5;y\n", "'1.200'"),
        ("a,b,class,label\n1,2,3,4\n", "could both be the labels; name one with --label-column"),
        ("5,2,0\n3,4,1\n", "no array or column called"),
        pytest.param("1.5," * 40_000, "more than 32,768 columns", id="too wide"),
        ("a,b,label\n", "no rows of numbers"),
        (bytes(range(256)), "is not text in UTF-8"),
    ],
)
def test_a_faulty_table_is_named(text, message, read_text):
    with pytest.raises(InputError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,d\n1,2,3,5\n,,,\n4,5,6,8\n", "row 1 .* line 3, is empty"),
        ("a,b,c,d\n1,2,3,5\n,,,\n", "row 1 .* line 3, is empty"),
        (",,,\n1,2,3,5\n4,5,6,8\n", "row 0 .* line 1, is empty"),
        ("7,,,\n1,2,3,5\n4,5,6,8\n", "row 0 .* holds nothing"),
        ("cat,,,\ncat,2,3,5\ndog,5,6,8\n", "row 0 .* holds nothing"),
        (" cat\n0.5 dog\n1.5 cat\n2.5 cat\n", "uneven: line 1"),
        ("species,400\ncat,0.5\ndog,1.5\n", "could be a header or a row"),
        ("a\n1.5\n\n2.5\n", "row 1 .* line 3, is empty"),
    ],
)
def test_no_row_is_dropped_at_predict(text, message, read_text):
    with pytest.raises(InputError, match=message):
        read_text(text, need_labels=False)


@pytest.mark.parametrize("first", ["400,410,420,430", "400,415,450,500", "1001,57,3020,88", "0,1,2", "0,1", "0"])
def test_a_first_row_of_numbers_that_could_be_a_header_is_refused(first, read_text):
    values = X[:, : first.count(",") + 1]
    text = first + "\n" + pd.DataFrame(values).to_csv(header=False, index=False)
    with pytest.raises(InputError, match=r"line 1.* --header or --no-header"):
        read_text(text, need_labels=False)
    np.testing.assert_array_equal(read_text(text, need_labels=False, header=True).features, values)
    assert len(read_text(text, need_labels=False, header=False).features) == 13
    assert len(read_text(text, need_labels=False, feature_columns=first.split(",")).features) == 12


@pytest.mark.parametrize(
    ("text", "features", "labels"),
    [
        ("0,1,2,3,4\n.5,3,1,2,x\n1.5,6,2,2,y\n", [[0.5, 3, 1, 2], [1.5, 6, 2, 2]], ["x", "y"]),
        ("0,25|cat\n-1,5|cat\n", [[0.25], [-1.5]], ["cat", "cat"]),
        ("RI,Na,label\n1,2,x\n", [[1, 2]], ["x"]),
        ("1.5,2,target\n3.5,4.5,other\n", [[1.5, 2], [3.5, 4.5]], ["target", "other"]),
        ('"a","label"\n"1",0.5,"x"\n"2",1.5,"y"\n', [[0.5], [1.5]], ["x", "y"]),
        ("a\tb\tlabel\n1,200\t0,5\tx\n", [[1.2, 0.5]], ["x"]),
        ('a, b, label,\n1, 2, "x, y",\n', [[1, 2]], ["x, y"]),
        ("a,ok,label\n1,True,x\n2,FALSE,y\n", [[1, 1], [2, 0]], ["x", "y"]),
        ("a,label\n5,1.0\n2,1\n3,2\n", [[5], [2], [3]], [1, 1, 2]),
        ("a,label\n5,h\u00e9ron\n2,he\u0301ron \n", [[5], [2]], ["héron"] * 2),
        ("a,y\n0.5,1\n1.5,0\n", [[0.5], [1.5]], [1, 0]),
    ],
)
def test_a_table_is_read_as_it_was_meant(text, features, labels, read_text):
    data = read_text(text)
    np.testing.assert_array_equal(data.features, np.float32(features))
    assert data.labels.tolist() == labels


@pytest.mark.parametrize("name", ["sample_id", "idx", "PassengerId", "Unnamed: 0", "filename"])
def test_an_identifier_is_left_out_and_reported(name, read_frame):
    data = read_frame(FLOWERS.assign(**{name: np.arange(12) ** 2}))
    np.testing.assert_array_equal(data.features, X[:, :2])
    assert (data.columns, data.label_column, data.ignored_columns) == (["Petal Length", "width"], "species", [name])


def test_a_column_that_numbers_the_rows_is_refused(read_frame):
    frame = FLOWERS.assign(No=np.arange(1, 13))
    with pytest.raises(InputError, match=r"'No' seems to number the rows.* --ignore-columns"):
        read_frame(frame)
    assert read_frame(frame, ignore_columns="no, width").columns == ["Petal Length"]


def test_an_index_that_pandas_saved_is_no_feature(tmp_path):
    FLOWERS.assign(specimen=np.arange(12) ** 2 % 7).set_index("specimen").to_parquet(tmp_path / "t.parquet")
    assert open_data(tmp_path / "t.parquet", need_labels=True).ignored_columns == ["specimen"]


@pytest.mark.parametrize("name", ["y", "Outcome"])
def test_the_label_is_never_guessed_between_two_columns(name, read_frame):
    frame = FLOWERS.rename(columns={"species": "sex"}).assign(**{name: [0, 1] * 6})
    for options in ({}, {"feature_columns": ["width"]}):
        with pytest.raises(InputError, match="could both be the labels; name one with --label-column"):
            read_frame(frame, **options)
    with pytest.raises(InputError, match=r"column 'sex' holds text.* --ignore-columns"):
        read_frame(frame, label_column=name)
    data = read_frame(frame, label_column=name.upper(), ignore_columns=["sex"])
    assert (data.labels.tolist(), data.label_column, data.ignored_columns) == ([0, 1] * 6, name, ["sex"])


def test_a_column_that_is_not_there_is_named(read_frame):
    for options in ({"label_column": "kind"}, {"ignore_columns": "kind"}):
        with pytest.raises(InputError, match="no column 'kind'; its columns are 'Petal Length', 'width'"):
            read_frame(FLOWERS, **options)


@pytest.mark.parametrize("name", ["label", "species"])
@pytest.mark.parametrize("labels", [None, ["a", None] * 6, ["x" * 600] * 12])
def test_the_label_column_does_not_matter_at_predict(name, labels, read_frame):
    frame = FLOWERS.drop(columns="species").assign(**{name: labels})
    for options in ({}, {"label_column": name}, {"label_column": "absent"}):
        np.testing.assert_array_equal(read_frame(frame, need_labels=False, **options).features, X[:, :2])


def test_a_models_columns_are_read_in_its_order_whatever_else_is_there(read_frame):
    frame = FLOWERS.assign(note="new", weight=0.5, sample_id=range(12))
    data = read_frame(frame, need_labels=False, label_column=0, feature_columns=["sample_id", "petal_length"])
    np.testing.assert_array_equal(data.features, np.c_[range(12), X[:, 0]])
    assert data.columns == ["sample_id", "Petal Length"]


def test_booleans_are_features(read_frame):
    data = read_frame(FLOWERS.rename(columns={"species": "label"}).assign(tall=[True, False] * 6))
    assert data.features[:, 2].tolist() == [1, 0] * 6


def test_a_frame_with_separate_labels_loses_only_a_copy_of_them():
    frame = pd.DataFrame({"a": X[:, 0], "class": [1, 2, 3] * 4})
    assert open_data(frame, [0, 1] * 6, need_labels=True).columns == ["a", "class"]
    assert open_data(frame, frame["class"], need_labels=True).columns == ["a"]
    with pytest.raises(InputError, match="column 'species' holds text"):
        open_data(FLOWERS, [0, 1] * 6, need_labels=True)


def test_a_column_of_vectors_is_the_features():
    data = open_data(pd.DataFrame({"text": "hello", "embedding": list(X), "label": NAMES}), need_labels=True)
    np.testing.assert_array_equal(data.features, X)
    assert (data.columns, data.ignored_columns, data.labels_are_text) == (None, ["text"], False)


def test_one_long_label_is_refused_before_room_is_made_for_it(read_text):
    tracemalloc.start()
    with pytest.raises(InputError, match=r"row 5000 .* has 5,000 characters"):
        read_text("a,label\n" + "0.5,x\n" * 5000 + "1.5," + "y" * 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e7


def test_a_regular_file_is_parsed_straight_to_numbers(tmp_path, monkeypatch):
    monkeypatch.delattr(text_tables, "_evened")
    text = "\ufeffMy title\r\n\r\n" + FLOWERS.to_csv(sep=";", decimal=",", lineterminator="\r\n")
    (tmp_path / "t.csv").write_bytes(text.encode())
    data = open_data(tmp_path / "t.csv", need_labels=True)
    np.testing.assert_array_equal(data.features, X[:, :2])
    assert data.labels.tolist() == FLOWERS.species.tolist()


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_empty_rows_do_not_make_a_file_slow_to_read(tmp_path, monkeypatch, end):
    lines = ["My title,,", ",,", *FLOWERS.to_csv(index=False).splitlines()]
    lines[5:5] = [",,", "", ",,"]
    lines += [",,"] * 40
    (tmp_path / "t.csv").write_bytes(end.join(lines).encode())
    monkeypatch.delattr(text_tables, "_evened")
    with pytest.raises(InputError, match="on line 6, is empty"):
        open_data(tmp_path / "t.csv", need_labels=False)
    data = open_data(tmp_path / "t.csv", need_labels=True)
    np.testing.assert_array_equal(data.features, X[:, :2])
    assert data.labels.tolist() == FLOWERS.species.tolist()
    assert "only empty cells: 6, 8, 19" in data.problems[0]


def test_pixels_with_no_header_do_not_rival_a_column_of_names(read_text):
    pixels = np.random.default_rng(0).integers(3, size=(12, 16))
    assert read_text(pd.DataFrame(pixels).assign(a=NAMES).to_csv(header=False, index=False)).label_column == "16"
    with pytest.raises(InputError, match="could both be the labels"):
        read_text(pd.DataFrame(pixels[:, :3]).assign(a=NAMES).to_csv(header=False, index=False))


def test_options_for_columns_are_not_passed_over_in_silence():
    data = open_data(X, NAMES, need_labels=True, table=TableOptions(ignore_columns=[0]))
    assert data.problems == ["Not a table, so the options for columns were not used"]


def test_fractions_are_features_whatever_their_name(read_frame):
    data = read_frame(FLOWERS.assign(row=X[:, 2], index=X[:, 3], id=np.arange(12.0)))
    assert (data.columns, data.ignored_columns) == (["Petal Length", "width", "row", "index"], ["id"])


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas])
def test_a_model_matches_the_columns_of_any_table_by_name(convert):
    frame = FLOWERS.rename(columns={"species": "label"}).assign(id=range(12))
    model = LowShotClassifier("prototypes").fit(convert(frame), frame["label"])
    assert model.feature_names_in_.tolist() == ["Petal Length", "width"]
    reordered = convert(frame[frame.columns[::-1]])
    np.testing.assert_array_equal(model.predict_proba(reordered), model.predict_proba(X[:, :2]))


def test_a_frame_of_objects_that_arrow_does_not_know():
    mixed = pd.DataFrame({"a": [0.5, "1.5"], "b": pd.arrays.SparseArray([0, 2.5]), "label": pd.Categorical([7, 3])})
    data = open_data(mixed, need_labels=True)
    assert (data.features.tolist(), data.labels.tolist()) == ([[0.5, 0], [1.5, 2.5]], [7, 3])
    tensors = pd.DataFrame({"embedding": pd.Series(list(torch.tensor(X)), dtype=object)})
    np.testing.assert_array_equal(open_data(tensors).features, X)
    assert open_data(FLOWERS.assign(uuid=b"\x01"), need_labels=True).ignored_columns == ["uuid"]
    with pytest.raises(InputError, match="'z' holds neither numbers nor text"):
        open_data(FLOWERS.drop(columns="species").assign(z=1j))
    assert open_data(pd.DataFrame(X)[[3, 1]]).columns is None


@pytest.mark.parametrize(
    ("name", "encoding", "pack", "note"),
    [
        ("t.csv", "cp1252", bytes, "Read as Windows-1252"),
        ("t.txt", "utf-16", bytes, "Read as UTF-16"),
        ("t.tab", "utf-8", bytes, ""),
        ("t.CSV.GZ", "utf-8-sig", gzip.compress, ""),
        ("t.tsv.bz2", "cp1252", bz2.compress, "Read as Windows-1252"),
    ],
)
@pytest.mark.parametrize("blank", ["", " \r\n"])
def test_encodings_and_compression(name, encoding, pack, note, blank, tmp_path):
    text = "größe\tlabel\r\n0,5\théron\r\n" + blank + "1,5\t€ – œuf\r\n"  # noqa: RUF001
    (tmp_path / name).write_bytes(pack(text.encode(encoding)))
    data = open_data(tmp_path / name, need_labels=True)
    assert (data.columns, data.labels.tolist()) == (["größe"], ["héron", "€ – œuf"])  # noqa: RUF001
    assert [problem.partition(";")[0] for problem in data.problems] == [note] * bool(note)


def test_an_accent_far_into_a_file_settles_its_encoding(read_text, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(text_tables, "_SAMPLE_BYTES", 1000)
    data = read_text(("a,label\n" + "0.5,egret\n" * 500 + "1.5,héron\n").encode("cp1252"))
    assert data.labels[-1] == "héron"
    assert "Windows-1252" in data.problems[0]


@pytest.mark.parametrize("sample_bytes", range(1000, 1004))
def test_a_sample_that_ends_within_a_letter_is_still_utf8(sample_bytes, read_text, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", sample_bytes)
    monkeypatch.setattr(text_tables, "_SAMPLE_BYTES", sample_bytes)
    data = read_text("a,label\n" + f"0.5,{'鷺' * 90}\n" * 20)
    assert (len(data.labels), data.labels[0][0], data.problems) == (20, "鷺", [])


def test_the_encoding_can_be_stated(read_text):
    text = "a,label\n0.5,čáp\n".encode("cp1250")
    data = read_text(text, encoding="cp1250")
    assert (data.labels.tolist(), data.problems) == (["čáp"], [])
    with pytest.raises(InputError, match="is not utf-8 text"):
        read_text(text, encoding="utf-8")
    with pytest.raises(InputError, match="encoding must be a name"):
        read_text(text, encoding="czech")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx", "t.jsonl"])
def test_a_damaged_table_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(FLOWERS.to_csv().encode())[:-30])
    with pytest.raises(InputError, match=f"{name}: is damaged"):
        open_data(tmp_path / name)


def test_a_file_that_inflates_hugely_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_MAX_UNCHECKED_BYTES", 1000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"0.5,1.5\n" * 10**6))
    with pytest.raises(InputError, match="inflates to more than 200 times"):
        open_data(tmp_path / "t.csv.gz")


def test_a_workbook_with_a_title_and_other_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame().to_excel(workbook, sheet_name="Empty")
        pd.DataFrame([["Run 3"]]).to_excel(workbook, sheet_name="Data", header=False, index=False, startcol=1)
        frame = pd.DataFrame(X).add_prefix("f").assign(label=NAMES)
        frame.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)
        FLOWERS.to_excel(workbook, sheet_name="Other")
    data = open_data(tmp_path / "t.xlsx", need_labels=True)
    np.testing.assert_array_equal(data.features, X)
    assert (data.labels.tolist(), data.problems) == (NAMES.tolist(), ["Read the sheet 'Data', the first of 2"])


@pytest.mark.parametrize("names", [["text", "intent"], ["utterance", "intent"], ["review", "label"]])
@pytest.mark.parametrize("need_labels", [True, False])
def test_sentences_must_be_embedded_first(names, need_labels, read_frame):
    rows = [(f"set {minutes} timers for {minutes} minutes", ["timer", "alarm"][minutes % 2]) for minutes in range(9)]
    with pytest.raises(InputError, match=r"must be embedded first.* docs/files\.md"):
        read_frame(pd.DataFrame(rows, columns=names), need_labels)


def test_a_cell_of_several_lines_may_be_ignored_but_a_stray_quote_loses_no_row(read_text):
    text = 'a,note,label\n0.5,"two\nlines",x\n1.5,,y\n'
    assert read_text(text, ignore_columns="note").labels.tolist() == ["x", "y"]
    with pytest.raises(InputError, match="line 5, holds 'oops'"):
        read_text(text + "oops,,y\n", ignore_columns="note")
    with pytest.raises(InputError, match="stray quote on line 102"):
        read_text("a,label,note\n" + "0.5,x,\n" * 100 + '1.5,y,"open\n2.5,y,\n', ignore_columns="note")
