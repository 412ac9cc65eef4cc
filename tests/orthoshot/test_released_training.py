"""Files that a release wrote. Never write them again: add new ones beside them when a format changes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lowshot import InputError
from lowshot.io.checkpoint import Checkpoint, RunIdentity, load_training_state
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.recipe import Recipe
from lowshot.orthoshot.trainer import History

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The losses of the runs in training-1-photos and training-2, as their own releases gave them when not stopped.
VERSION_1_LOSSES = [[12.568851, 0.212802], [12.052649, 0.212742], [8.514023, 0.212504], [10.814332, 0.212353]]
VERSION_2_LOSSES = [3.533628, 3.800568, 3.827526, 3.602516]


def test_a_version_1_checkpoint_opens_whole(tmp_path):
    identity = RunIdentity("", {}, {}, version_1_recipes=lambda: {"fixture": {}})
    saved = Checkpoint(shutil.copy(FIXTURES / "training-1", tmp_path), "training", identity, 30).resume()
    learner = Learner(nn.Conv2d(3, 2, 16), Recipe(), 2, 2)
    optimiser = torch.optim.AdamW(learner.parameters())
    load_training_state(learner, optimiser, saved.tensors)
    assert History(**saved.progress["history"]).best == [2, 50, 60]
    assert torch.equal(learner.network.weight, saved.tensors["best/weight"])
    assert optimiser.state[learner.network.weight]["step"] == 1


@pytest.mark.usefixtures("narrow_networks")
def test_a_version_1_run_of_the_defaults_ends_with_the_recipe_that_it_began_with(train, tmp_path):
    checkpoint = shutil.copy(FIXTURES / "training-1-photos", tmp_path)
    with pytest.raises(InputError, match="other data, settings or seed"):
        train(checkpoint=checkpoint, penalty=0)
    for _ in range(2):  # The first call leaves the file in today's format.
        trained = train(checkpoint=checkpoint)
        np.testing.assert_allclose(trained.history.losses, VERSION_1_LOSSES, rtol=1e-4)
        assert (trained.last.name, trained.recipe.head, trained.recipe.penalty) == ("conv4", "linear", 0.1)
        assert not trained.last.preprocessing.mirror


@pytest.mark.usefixtures("narrow_networks")
def test_a_version_2_run_resumes(train, tmp_path):
    trained = train(checkpoint=shutil.copy(FIXTURES / "training-2", tmp_path), batch=8)
    np.testing.assert_allclose(np.array(trained.history.losses)[:, 0], VERSION_2_LOSSES, rtol=1e-4)
    assert (trained.last.name, trained.recipe.head, trained.recipe.centre) == ("conv4-tapered", "softmax", True)
