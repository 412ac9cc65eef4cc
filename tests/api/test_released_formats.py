"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lowshot import LowShotClassifier, embed
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import Recipe
from lowshot.orthoshot.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
PIXELS = (np.arange(2 * 16 * 16 * 3) ** 2 % 251).astype(np.uint8).reshape(2, 16, 16, 3)
SMALL_CPAAN = "cpaan:hidden=4:noise_dimensions=2:mixture_components=2:episodes=6"


def small_trainer():
    return Trainer(Learner(nn.Conv2d(3, 2, 16), Recipe(), 2, 2), None, Process(torch.device("cpu")), 0)


@pytest.mark.parametrize("name", EXPECTED["probabilities"])
def test_a_model_predicts_and_grows(name):
    model, queries = LowShotClassifier.load(FIXTURES / name), EXPECTED["features"][::9]
    np.testing.assert_allclose(model.predict_proba(queries), EXPECTED["probabilities"][name], atol=1e-4)
    assert "new" in model.add_classes(queries[:1], ["new"]).classes_


def test_a_backbone_and_its_cache(tmp_path, monkeypatch):
    fresh = embed(PIXELS, FIXTURES / "backbone-1")
    monkeypatch.setenv("LOWSHOT_CACHE", str(shutil.copytree(FIXTURES / "cache-1", tmp_path / "cache")))
    cached = embed(PIXELS, FIXTURES / "backbone-1")
    assert (fresh.computed, cached.computed) == (2, 0)
    np.testing.assert_allclose(fresh.features, cached.features, atol=1e-5)


def test_a_cpaan_checkpoint_resumes(tmp_path, capsys):
    checkpoint = shutil.copy(FIXTURES / "checkpoint-1", tmp_path)
    LowShotClassifier(SMALL_CPAAN, checkpoint=checkpoint, verbose=True).fit(EXPECTED["features"], EXPECTED["labels"])
    assert "at episode 6" in capsys.readouterr().err


def test_a_training_checkpoint_resumes():
    trainer = small_trainer()
    trainer._resume(FIXTURES / "training-1", "fixture", False)
    assert trainer.history.best == [2, 50, 60]
    assert torch.equal(trainer.learner.network.weight, trainer.best_weights["weight"])
    assert trainer.optimiser.state[trainer.learner.network.weight]["step"] == 1
