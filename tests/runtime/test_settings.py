from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowshot import InputError
from lowshot.runtime.settings import Bounds, Count, as_text, check_settings, declared_settings


@dataclass
class Example:
    count: Count = 1
    share: Annotated[float, Bounds(above=0, at_most=1)] = 0.5
    offset: float = 0.0
    flag: bool = False
    note: str = ""
    head: Literal["linear", "cosine"] = "linear"
    steps: tuple[Literal["crop", "flip"], ...] = ()
    limit: Annotated[int | None, Bounds(at_least=2)] = None
    network: object = None


def check(**given):
    return check_settings(declared_settings(Example), given)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("count", "10000", 10_000),
        ("count", np.int64(3), 3),
        ("share", 1, 1.0),
        ("offset", "-1e-3", -0.001),
        ("flag", "TRUE", True),
        ("note", "Any Text", "Any Text"),
        ("note", "true", "true"),
        ("head", "Cosine", "cosine"),
        ("steps", "flip, crop", ("flip", "crop")),
        ("steps", ["crop"], ("crop",)),
        ("steps", "none", ()),
        ("limit", "none", None),
        ("limit", "2", 2),
        ("network", len, len),
    ],
)
def test_a_value_or_its_text_becomes_the_annotated_type(name, value, expected):
    found = check(**{name: value})[name]
    assert found == expected
    assert type(found) is type(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", 0, "count must be a whole number of at least 1 and up to 10,000, got 0"),
        ("count", "10001", "whole number"),
        ("count", 2.5, "whole number"),
        ("count", True, "whole number"),
        ("count", 10**400, "whole number"),
        ("share", 0, "share must be a number above 0 and up to 1"),
        ("offset", "nan", "offset must be a number, got 'nan'"),
        ("offset", float("inf"), "must be a number"),
        ("flag", "yes", "one of true, false"),
        ("note", 3, "must be text"),
        ("head", "linaer", "Did you mean 'linear'"),
        ("steps", "crop,turn", "each of steps must be one of crop, flip"),
        ("steps", 3, "must be a list"),
        ("limit", 1, "at least 2"),
        ("network", "resnet", "cannot be given as text"),
        ("cuont", 1, "Did you mean 'count'"),
    ],
)
def test_a_bad_setting_is_named(name, value, message):
    with pytest.raises(InputError, match=message):
        check(**{name: value})


def test_annotations_may_be_missing_or_quoted():
    def method(dimensions, size=3, word="a", rate: "float" = 1, **others): ...

    def unresolved(size: "NotImported" = 3): ...  # noqa: F821

    given = {"size": "4", "word": "b", "rate": "0.5"}
    assert check_settings(declared_settings(method, skip=1), given) == {"size": 4, "word": "b", "rate": 0.5}
    assert check_settings(declared_settings(unresolved), {"size": "4"}) == {"size": 4}


@given(
    st.fixed_dictionaries(
        {
            "count": st.integers(1, 10_000),
            "offset": st.floats(allow_nan=False, allow_infinity=False),
            "flag": st.booleans(),
            "note": st.text("aZ 1,="),
            "steps": st.lists(st.sampled_from(["crop", "flip"])).map(tuple),
            "limit": st.none() | st.integers(2),
        }
    )
)
def test_a_value_is_read_back_from_its_text(settings):
    assert check(**{name: as_text(value) for name, value in settings.items()}) == settings
