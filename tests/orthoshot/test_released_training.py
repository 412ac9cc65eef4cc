"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

from pathlib import Path

import torch
from torch import nn

from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.orthoshot.recipe import Recipe
from lowshot.orthoshot.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def small_trainer():
    return Trainer(Learner(nn.Conv2d(3, 2, 16), Recipe(), 2, 2), None, Process(torch.device("cpu")), 0)


def test_a_training_checkpoint_resumes():
    trainer = small_trainer()
    trainer._resume(FIXTURES / "training-1", "fixture", False)
    assert trainer.history.best == [2, 50, 60]
    assert torch.equal(trainer.learner.network.weight, trainer.best_weights["weight"])
    assert trainer.optimiser.state[trainer.learner.network.weight]["step"] == 1
