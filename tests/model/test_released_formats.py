"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import json
from pathlib import Path

import numpy as np
import pytest

from lowshot import LowShotClassifier

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["probabilities"])
def test_a_model_predicts_and_grows(name):
    model, queries = LowShotClassifier.load(FIXTURES / name), EXPECTED["features"][::9]
    np.testing.assert_allclose(model.predict_proba(queries), EXPECTED["probabilities"][name], atol=1e-4)
    assert "new" in model.add_classes(queries[:1], ["new"]).classes_
