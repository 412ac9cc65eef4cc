"""Files that a release wrote, with what that release made of them. Never write them again: add new ones beside them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from lowshot import InputError, LowShotClassifier

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED, VERSION_1, VERSION_2, VERSION_3 = (
    json.loads((FIXTURES / f"{name}.json").read_text())
    for name in ("expected", "model-1-behaviour", "model-2-behaviour", "model-3-behaviour")
)
FEATURES = np.array(EXPECTED["features"])
NEAR_AND_FAR = np.concatenate([FEATURES[::3], FEATURES[::3][::-1] * 1.5 - FEATURES[::3] * 0.5, FEATURES[::3] * 0.3])


@pytest.mark.parametrize("name", EXPECTED["probabilities"])
def test_a_version_1_model_predicts_and_grows_as_it_did(name, tmp_path):
    LowShotClassifier.load(FIXTURES / name).save(tmp_path / "saved again")
    for path in (FIXTURES / name, tmp_path / "saved again"):
        model = LowShotClassifier.load(path)
        np.testing.assert_allclose(model.predict_proba(FEATURES[::9]), EXPECTED["probabilities"][name], atol=1e-4)
        assert model.is_known(NEAR_AND_FAR).tolist() == [digit == "1" for digit in VERSION_1[name]["known"]]
    with pytest.warns(UserWarning, match="version 1 model keeps no examples"):
        model.add_classes(NEAR_AND_FAR[-2:] + 1, ["a0", "a0"])
    np.testing.assert_allclose(model.predict_proba(NEAR_AND_FAR[:2]), VERSION_1[name]["grown"], atol=1e-3)


@pytest.mark.filterwarnings("ignore:A version 1 model")
@pytest.mark.parametrize("name", ["model-1-auto", "model-1-attentive", "model-1-cpaan"])
def test_a_version_1_model_can_lose_and_rename_classes(name):
    model = LowShotClassifier.load(FIXTURES / name)
    gone, renamed = model.base_classes_[:2].tolist()
    before = model.predict(FEATURES)
    after = model.remove_classes([gone]).rename_classes({renamed: "zebra"}).predict(FEATURES)
    assert gone not in model.classes_
    assert (after == np.where(before == renamed, "zebra", before))[before != gone].mean() > 0.9
    for call in (model.novelty, model.add_unlabelled, model.remove_examples):
        with pytest.raises(InputError, match=r"version 1 model .*fit it again"):
            call(FEATURES)


@pytest.mark.parametrize("name", VERSION_2 | VERSION_3)
def test_a_later_model_predicts_as_it_did(name, tmp_path):
    expected = (VERSION_2 | VERSION_3)[name]
    LowShotClassifier.load(FIXTURES / name).save(tmp_path / "saved again")
    for model in map(LowShotClassifier.load, (FIXTURES / name, tmp_path / "saved again")):
        np.testing.assert_allclose(model.predict_proba(expected["queries"]), expected["probabilities"], atol=1e-4)
        np.testing.assert_allclose(model.novelty(expected["queries"]), expected["novelty"], atol=1e-3)


@pytest.mark.parametrize("name", ["model-2-sampled", "model-3-sampled"])
def test_a_model_that_kept_only_some_rows_still_counts_them_all(name, classes):
    x, y = classes([300, 20, 3], 4, separation=2)
    x = x.round(2)
    model = LowShotClassifier.load(FIXTURES / name).remove_examples(x[y == 0][:100])._model
    assert not model.examples.is_kept.all()
    expected = model.method.prepare(torch.from_numpy(x[y == 0][100:])).mean(0)
    np.testing.assert_allclose(model.memory.means[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model-2-auto", "model-2-wide", "model-2-sampled"])
def test_exporting_a_version_2_model_fits_it_again_and_says_so(name, tmp_path):
    model, queries = LowShotClassifier.load(FIXTURES / name), VERSION_2[name]["queries"]
    with pytest.warns(UserWarning, match="fitted again from its kept rows"):
        model.save(tmp_path / "export", prediction_only=True)
    assert not any(part.startswith(("method.", "examples.")) for part in load_file(tmp_path / "export"))
    assert (LowShotClassifier.load(tmp_path / "export").predict(queries) == model.predict(queries)).mean() > 0.6
    np.testing.assert_allclose(model.predict_proba(queries), VERSION_2[name]["probabilities"], atol=1e-4)


@pytest.mark.parametrize("name", ["model-1-auto", "model-1-matching", "model-2-prediction-only"])
def test_an_earlier_model_without_its_rows_cannot_be_exported(name, tmp_path):
    with pytest.raises(InputError, match=r"fit it again|cannot be exported"):
        LowShotClassifier.load(FIXTURES / name).save(tmp_path / "export", prediction_only=True)


def test_a_version_2_model_knows_its_examples_and_grows():
    model = LowShotClassifier.load(FIXTURES / "model-2-auto")
    assert model.remove_examples(FEATURES[:1]).class_counts_.sum() == len(FEATURES) - 1
    assert "new" in model.add_classes(FEATURES[:1], ["new"]).classes_
