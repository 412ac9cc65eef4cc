import numpy as np
import pytest
import safetensors.numpy
import torch

from lowshot import InputError, LowShotClassifier
from lowshot.methods import Method, registry
from lowshot.methods.registry import method_names

NOT_LINEAR = {"siamese", "maml", "matching", "prototype-matching", "cpaan:head=linear"}


@pytest.mark.parametrize("method", [*method_names(), "cpaan:head=linear", "covariance-prior:cosine=false"])
def test_an_export_predicts_exactly_from_three_vectors_a_class_or_is_refused(method, classes, tmp_path):
    (x, y), (queries, _) = classes([12, 12, 12, 4], 96), classes([9] * 6, 96, seed=1)
    model = LowShotClassifier(method, episodes=2).fit(x, y)
    if method in NOT_LINEAR:
        with pytest.raises(InputError, match="cannot be exported; 'auto' can"):
            model.save(tmp_path / "model", prediction_only=True)
        assert not (tmp_path / "model").exists()
        return
    model.save(tmp_path / "model", prediction_only=True)
    loaded = LowShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))
    np.testing.assert_array_equal(loaded.novelty(queries), model.novelty(queries))
    # The head ranks as the method that it stands for does.
    np.testing.assert_array_equal(loaded.predict(queries), model._model.method(torch.from_numpy(queries)).argmax(1))
    assert sum(array.size for array in safetensors.numpy.load_file(tmp_path / "model").values()) <= 3 * 4 * 96
    assert (loaded.specification_, loaded.class_counts_.tolist()) == (model.specification_, [12, 12, 12, 4])
    assert len(loaded.suggest(queries, 3)) == 3
    with pytest.raises(InputError, match="for prediction only"):
        loaded.add_classes(queries[:1], [1])


def test_the_manuals_formula_gives_the_probabilities_and_no_row_can_be_had_back(embeddings, tmp_path):
    (x, y), (unlabelled, _) = embeddings([6] * 4), embeddings([10] * 4, seed=1)
    model = LowShotClassifier().fit(x, y).add_unlabelled(unlabelled)
    model.save(tmp_path / "model", prediction_only=True)
    parts = safetensors.numpy.load_file(tmp_path / "model")
    rows = np.concatenate([x, unlabelled])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    logits = (rows - parts["head.space.centre"]) / parts["head.space.unit"] @ parts["head.weight"].T + parts[
        "head.bias"
    ]
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), model.predict_proba(rows), atol=1e-4)

    vectors = np.concatenate([array.reshape(-1, 256) for array in parts.values() if array.shape[-1:] == (256,)])
    coefficients = np.linalg.lstsq(vectors.T, rows.T)[0]
    assert np.linalg.norm(rows - coefficients.T @ vectors, axis=1).min() > 0.3


def test_a_small_method_of_ones_own_can_be_exported(data, tmp_path, monkeypatch):
    class Manhattan(Method):
        def scores(self, points):
            return -torch.cdist(points, self.prototypes, p=1)

    monkeypatch.setitem(registry.METHODS, "manhattan", Manhattan)
    model = LowShotClassifier("manhattan").fit(data.x, data.y)
    model.save(tmp_path / "model", prediction_only=True)
    loaded = LowShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(data.queries), model.predict_proba(data.queries))


@pytest.mark.parametrize("method", ["auto", "prototypes"])
def test_a_far_class_does_not_blur_two_near_ones(method):
    labels = np.arange(3).repeat(50)
    x = np.array([0, 8, 1e5])[labels, None] + np.random.default_rng(0).normal(size=(150, 1))
    assert LowShotClassifier(method).fit(x, labels).score(x, labels) == 1
