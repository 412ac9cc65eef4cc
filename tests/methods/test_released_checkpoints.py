"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from lowshot import InputError, LowShotClassifier

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
# For each file that stopped after three episodes of six: its method, and its unbroken losses to six decimals.
UNBROKEN = json.loads((FIXTURES / "checkpoint-histories.json").read_text())
SMALL_CPAAN = "cpaan:hidden=4:noise_dimensions=2:mixture_components=2:episodes=6"


def resumed(method, checkpoint):
    return LowShotClassifier(method, checkpoint=checkpoint, verbose=True).fit(EXPECTED["features"], EXPECTED["labels"])


def test_a_finished_checkpoint_opens(tmp_path, capsys):
    resumed(SMALL_CPAAN, shutil.copy(FIXTURES / "checkpoint-1", tmp_path))
    assert "at episode 6" in capsys.readouterr().err


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_checkpoint_goes_on_with_the_loss_that_it_began_with(name, tmp_path, capsys):
    checkpoint = shutil.copy(FIXTURES / name, tmp_path)
    # The second time, the file is the one that the first wrote, in today's format.
    for episode in (3, 6):
        model = resumed(UNBROKEN[name]["method"], checkpoint)
        assert f"at episode {episode}" in capsys.readouterr().err
        np.testing.assert_allclose(model._model.method.history, UNBROKEN[name]["history"], rtol=1e-4, atol=1e-6)
        assert ("per-pair" in model.specification_) == (name == "checkpoint-2-paper")


def test_a_version_1_checkpoint_is_refused_for_a_loss_that_it_never_had(tmp_path):
    checkpoint = shutil.copy(FIXTURES / "checkpoint-1-paper", tmp_path)
    with pytest.raises(InputError, match="other data, settings or seed"):
        resumed(UNBROKEN["checkpoint-1-paper"]["method"] + ":covariance_loss=per-pair", checkpoint)
