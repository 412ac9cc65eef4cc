"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import json
import shutil
from pathlib import Path

from lowshot import LowShotClassifier

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SMALL_CPAAN = "cpaan:hidden=4:noise_dimensions=2:mixture_components=2:episodes=6"


def test_a_cpaan_checkpoint_resumes(tmp_path, capsys):
    checkpoint = shutil.copy(FIXTURES / "checkpoint-1", tmp_path)
    LowShotClassifier(SMALL_CPAAN, checkpoint=checkpoint, verbose=True).fit(EXPECTED["features"], EXPECTED["labels"])
    assert "at episode 6" in capsys.readouterr().err
