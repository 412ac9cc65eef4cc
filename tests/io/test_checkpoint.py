from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from lowshot import InputError
from lowshot.io.checkpoint import Checkpoint, RunIdentity, load_training_state, training_state
from lowshot.io.tensor_file import TensorFormat

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = RunIdentity("data", requested={"steps": ("crop",)}, recipe={"steps": ("crop",), "rate": 0.1})
NEW_DEFAULTS = {"steps": ("crop",), "rate": 0.2}


def checkpoint(path, identity=RUN, seconds=1000):
    return Checkpoint(path, "training", identity, seconds)


@pytest.fixture
def path(tmp_path):
    checkpoint(tmp_path / "run").save({"step": 3}, {"extra": torch.ones(2)})
    return tmp_path / "run"


def test_a_run_keeps_its_recipe_after_the_defaults_change(path):
    later = checkpoint(path, replace(RUN, recipe=NEW_DEFAULTS))
    assert later.resume().progress == {"step": 3}
    later.save({"step": 4}, {})
    saved = checkpoint(path, replace(RUN, recipe=NEW_DEFAULTS)).resume()
    assert saved.recipe == {"steps": ["crop"], "rate": 0.1}
    assert saved.progress == {"step": 4}


def test_the_same_recipe_resumes_however_it_is_asked_for(path):
    assert checkpoint(path, replace(RUN, requested=RUN.recipe)).resume().tensors["extra"].tolist() == [1, 1]


@pytest.mark.parametrize("changes", [{"data": "other"}, {"requested": {"rate": 0.2}, "recipe": NEW_DEFAULTS}])
def test_another_run_is_refused(path, changes):
    with pytest.raises(InputError, match="other data, settings or seed"):
        checkpoint(path, replace(RUN, **changes)).resume()


def test_a_run_that_has_not_begun_has_nothing_to_resume(tmp_path):
    assert checkpoint(None).resume() is None
    assert checkpoint(tmp_path / "run").resume() is None
    with pytest.raises(InputError, match="does not exist"):
        checkpoint(tmp_path / "missing" / "run").resume()


def test_a_file_that_lacks_parts_is_called_damaged(path):
    TensorFormat("training", 2).write(path, {"data": "data"}, {})
    with pytest.raises(InputError, match="is damaged"):
        checkpoint(path).resume()


def test_a_save_is_due_after_the_interval(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("lowshot.io.checkpoint.time.monotonic", lambda: now[0])
    timed = checkpoint(None, seconds=10)
    assert not timed.is_due()
    now[0] = 10
    assert timed.is_due()
    timed.save({}, {})
    assert not timed.is_due()


def test_version_1_gives_the_recipe_that_matches_its_identity():
    candidates = {"another": {"rate": 1}, "fixture": {"rate": 2}}
    saved = checkpoint(FIXTURES / "training-1", replace(RUN, version_1_recipes=lambda: candidates)).resume()
    assert saved.recipe == {"rate": 2}
    assert saved.progress["history"]["validations"] == [[2, 50, 60]]
    with pytest.raises(InputError, match="other data, settings or seed"):
        checkpoint(FIXTURES / "training-1").resume()


@pytest.mark.parametrize(
    "make_optimiser",
    [lambda weights: torch.optim.AdamW(weights, fused=True), lambda weights: torch.optim.SGD(weights, 0.1, 0.9)],
)
def test_training_goes_on_as_if_unbroken(tmp_path, make_optimiser):
    images = torch.randn(4, 3, 5, 5)

    def start():
        network = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
        return network, make_optimiser(network.parameters())

    def step(network, optimiser):
        optimiser.zero_grad()
        network(images).relu().sum().backward()
        optimiser.step()

    unbroken = start()
    step(*unbroken)
    checkpoint(tmp_path / "run").save({}, training_state(*unbroken))
    resumed = start()
    load_training_state(*resumed, checkpoint(tmp_path / "run").resume().tensors)
    step(*unbroken)
    step(*resumed)
    torch.testing.assert_close(training_state(*resumed), training_state(*unbroken), rtol=0, atol=0)
