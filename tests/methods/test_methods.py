import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lowshot import InputError, LowShotClassifier
from lowshot.methods.baselines.hallucination import mine_analogies
from lowshot.methods.interface import signed_power
from lowshot.methods.linear_head import LinearHead
from lowshot.methods.registry import choose_method, spell


@pytest.mark.parametrize(
    "spec", ["cpaan:sampling=hard:head=linear", "c-gan", "covariance-prior:ridge=0.5:cosine=false"]
)
def test_settings_are_spelled_as_they_are_read(spec):
    assert spell(*choose_method(spec)) == spec


def test_a_methods_own_settings_win():
    settings = choose_method("cdeli-gan:recipe=paper:episodes=7", "default", 99).settings
    assert (settings["hidden"], settings["episodes"], settings["covariance_weight"]) == (512, 7, 0)
    assert choose_method("attentive", episodes=99).settings["episodes"] == 99


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cpaan:hiden=3", "Did you mean 'hidden'"),
        ("cpaan:hidden=0", "hidden must be a whole number of at least 1"),
        ("cpaan:hidden=1e9", "hidden must be"),
        ("covariance-prior:ridge=nan", "ridge must be a number"),
        ("cpaan:head", "head must be one of prototype, linear"),
        ("auto:ridge=1", "has no settings"),
        (None, "method must be one of"),
    ],
)
def test_a_bad_setting_is_named(spec, message):
    with pytest.raises(InputError, match=message):
        choose_method(spec)


@pytest.mark.parametrize("count", [2, 4])
def test_the_linear_head_is_balanced_logistic_regression(count, classes):
    x, y = classes([60, 5, 20, 9][:count])
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    head = LinearHead()
    head.fit(torch.tensor(x * 50 + 3), torch.tensor(y))
    expected = LogisticRegression(class_weight="balanced").fit(x, y).predict_proba(x)
    np.testing.assert_allclose(head(torch.tensor(x * 50 + 3)).softmax(1), expected, atol=2e-3)


def test_too_many_classes_for_a_linear_head_are_refused():
    with pytest.raises(InputError, match="up to 2,000 classes"):
        LowShotClassifier("logistic").fit(np.ones((2001, 2)), np.arange(2001))


def test_a_planted_analogy_is_mined():
    sources, targets = torch.randn(2, 1, 9, 30, generator=torch.Generator().manual_seed(0))
    targets[0, 2] = targets[0, 7] + 0.5 * (sources[0, 4] - sources[0, 1])
    assert [found.item() for found in mine_analogies(sources, targets, torch.tensor([[1]]), torch.tensor([[4]]))] == [
        7,
        2,
    ]


@pytest.mark.parametrize("method", ["matching", "prototype-matching", "attentive", "hallucination", "imagination"])
def test_training_lowers_the_loss(method, classes):
    x, y = classes([30] * 12, separation=0.5)
    history = LowShotClassifier(f"{method}:learning_rate=0.003", episodes=200).fit(x, y)._model.method.history
    assert history[-50:].mean() < history[:20].mean()


def test_distribution_calibration_borrows_its_neighbours_statistics():
    rng = np.random.default_rng(0)
    centres, spreads = np.array([[10, 10], [13, 10], [40, 40]]), np.array([[1, 0.2], [0.2, 0.6], [3, 3]])
    roots = np.concatenate([*(centres[:, None] + spreads[:, None] * rng.normal(size=(3, 250, 2))), [[10, 13]]])
    model = LowShotClassifier("distribution-calibration").fit(roots**2, np.arange(751) // 250)
    drawn = np.sqrt(model.generate(3, 5000))
    np.testing.assert_allclose(drawn.mean(0), [11, 11], atol=0.1)
    np.testing.assert_allclose(drawn.var(0), (spreads[:2] ** 2).mean(0), rtol=0.2)


@pytest.mark.parametrize("power", [0.05, 0.5, 0.7, 2])
def test_signed_power_keeps_signs_and_zeros(power):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-15, 15, 61)])
    values = torch.cat([sizes, -sizes])
    expected = values.double().abs() ** power * values.sign()
    torch.testing.assert_close(signed_power(values, power).double(), expected, rtol=1e-5, atol=0)
