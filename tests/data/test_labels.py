import numpy as np
import pandas as pd
import pytest
import torch

from lowshot import InputError
from lowshot.data.labels import as_labels, encode_labels, match_labels, typed_labels

COMPOSED = "h\u00e9ron"
DECOMPOSED = "he\u0301ron"


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["dog ", "\u00a0dog", DECOMPOSED], ["dog", "dog", COMPOSED]),
        (np.array([b"dog "]), ["dog"]),
        (pd.Series(["NA", "007"], dtype="category"), ["NA", "007"]),
        (list(torch.tensor([7, 1000])), [7, 1000]),
        ([1.0, 2.0], [1.0, 2.0]),
        ([True, False], [True, False]),
        (["1.0", "2"], ["1.0", "2"]),
    ],
)
def test_labels_are_canonical_and_keep_their_type(labels, expected):
    assert typed(as_labels(labels, len(expected)).tolist()) == typed(expected)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.0", "1", "-2"], [1, 1, -2]),
        (["1.0", "2.000000000000000000e+01"], [1.0, 20.0]),
        (["1.0", "1", "cat"], ["1", "1", "cat"]),
        (["007", "7"], ["007", "7"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
    ],
)
def test_labels_from_text(cells, expected):
    assert typed(typed_labels(cells).tolist()) == typed(expected)


@pytest.mark.parametrize(
    ("labels", "known", "from_text", "expected"),
    [
        (["dog", COMPOSED, "fox "], ["dog ", DECOMPOSED], False, ["dog ", DECOMPOSED, "fox"]),
        (["dog"], ["dog ", "dog"], False, ["dog"]),
        ([1, 3], [1.0, 2.0], False, [1.0, 3.0]),
        ([1.0], [1, 2], False, [1]),
        ([300], np.uint8([1, 2]), False, [300]),
        ([1, 3], ["1.0", "2.0"], True, ["1.0", "3"]),
        ([7.0], ["7", "cat"], True, ["7"]),
        (["1.0", "3"], [1, 2], True, [1, 3]),
        (["TRUE"], [False, True], True, [True]),
    ],
)
def test_labels_are_spelled_as_the_known_ones_are(labels, known, from_text, expected):
    assert typed(match_labels(labels, np.array(known), from_text).tolist()) == typed(expected)


@pytest.mark.parametrize(
    ("labels", "known", "from_text", "message"),
    [
        (["1"], [1], False, "like 1, but these are like '1'"),
        ([1], ["1"], False, "like '1', but these are like 1"),
        (["1", "007"], [1], True, "these are like '007'"),
        ([1, 2], [True], False, "these are like 2"),
    ],
)
def test_labels_of_another_kind_are_refused(labels, known, from_text, message):
    with pytest.raises(InputError, match=message):
        match_labels(labels, np.array(known), from_text)


def test_labels_that_differ_in_letter_case_are_named_and_kept_apart():
    with pytest.warns(UserWarning, match="'Cat' and 'cat'"):
        assert len(encode_labels(np.array(["cat", "Cat"]))[0]) == 2
    with pytest.warns(UserWarning, match="'Cat' and 'cat'"):
        assert match_labels(["Cat"], np.array(["cat"])).tolist() == ["Cat"]


@pytest.mark.filterwarnings("ignore:The labels")
def test_any_known_label_is_matched_to_a_known_class():
    rng = np.random.default_rng(0)
    for _ in range(200):
        names = ["".join(rng.choice(list(" e\u0301\u00e910."), rng.integers(5))) for _ in range(6)]
        canonical = as_labels(names, len(names))
        np.testing.assert_array_equal(as_labels(canonical, len(names)), canonical)
        assert set(match_labels(names, np.array(names)).tolist()) <= set(names)
