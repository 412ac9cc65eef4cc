import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from lowshot import InputError, LowShotClassifier
from lowshot.data.classes import EpisodeMemory
from lowshot.methods import METHODS, ClassMemory, ClassRows, Run
from lowshot.methods.baselines import maml
from lowshot.methods.baselines.hallucination import mine_analogies
from lowshot.methods.interface import signed_power
from lowshot.methods.linear_head import LinearHead
from lowshot.methods.registry import choose_method

pytestmark = pytest.mark.usefixtures("_no_gradients")
ONE_OF_EACH_CLASS = list({method: name for name, method in METHODS.items()}.values())


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def grouped(x, y):
    return ClassRows.group(x, y, y.max() + 1)


def fitted(spec, base, episodes):
    method = choose_method(spec, episodes=episodes).build(base.dimensions)
    method.fit(method.prepared(base), Run())
    return method


def memory_of(method, rows, is_base):
    empty = ClassMemory.empty(rows.dimensions, is_base)
    return empty.grown(method.prepared(rows), method.examples_per_class(empty))


def updated(method, memory):
    method = method.copy()
    method.update(memory, torch.ones_like(memory.is_base))
    return method


@pytest.mark.parametrize("name", ONE_OF_EACH_CLASS)
@pytest.mark.parametrize("kept", [[0, 2, 3, 9], [8, 9]], ids=["some base classes", "no base classes"])
def test_an_update_with_fewer_classes_forgets_the_others(name, kept, data):
    rows = grouped(data.x, data.y)
    is_base = torch.arange(10) < 8
    keep = torch.isin(torch.arange(10), torch.tensor(kept))
    fresh = fitted(name, rows.classes(is_base), episodes=2)
    used = updated(fresh, memory_of(fresh, rows, is_base))
    assert fresh.trains == (len(fresh.history) > 0)

    scores = []
    for method in (fresh, used):
        for buffer in method.base_class_buffers:
            if len(values := getattr(method, buffer)):
                setattr(method, buffer, values[keep[is_base]])
        memory = memory_of(method, rows.classes(keep), is_base[keep])
        scores.append(updated(method, memory)(torch.from_numpy(data.queries)))
    assert scores[0].shape == (len(data.queries), len(kept))
    assert scores[0].isfinite().all()
    assert torch.equal(*scores)


@pytest.mark.parametrize("count", [2, 4])
def test_the_linear_head_is_balanced_logistic_regression(count, classes):
    x, y = classes([60, 5, 20, 9][:count])
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    head = LinearHead()
    head.fit(torch.tensor(x * 50 + 3), torch.tensor(y))
    expected = LogisticRegression(class_weight="balanced").fit(x, y).predict_proba(x)
    np.testing.assert_allclose(head(torch.tensor(x * 50 + 3)).softmax(1), expected, atol=2e-3)


@pytest.mark.parametrize("method", ["logistic", "maml", "cpaan:head=linear"])
def test_too_many_classes_for_a_linear_head_are_refused(method):
    with pytest.raises(InputError, match="up to 2,000 classes"):
        choose_method(method).build(2).check_class_count(2001)


def test_a_planted_analogy_is_mined():
    sources, targets = torch.randn(2, 1, 9, 30)
    targets[0, 2] = targets[0, 7] + 0.5 * (sources[0, 4] - sources[0, 1])
    start, end = mine_analogies(sources, targets, torch.tensor([[1]]), torch.tensor([[4]]))
    assert (start.item(), end.item()) == (7, 2)


@pytest.mark.parametrize(
    "spec",
    ["matching", "prototype-matching:hidden=16", "attentive", "hallucination:hidden=32", "imagination:hidden=32"],
)
def test_training_lowers_the_loss(spec, classes):
    base = grouped(*classes([30] * 12, separation=0.5))
    trained = fitted(f"{spec}:learning_rate=0.01", base, episodes=150).history
    # The same tasks, with weights that hardly move.
    untrained = fitted(f"{spec}:learning_rate=1e-12", base, episodes=150).history
    assert trained[-50:].mean() < 0.9 * untrained[-50:].mean()


@pytest.mark.parametrize("spec", ["siamese:hidden=64", "maml:hidden=64:inner_steps=2"])
def test_training_helps_on_classes_that_it_never_saw(spec, classes):
    rows = grouped(*classes([30] * 50))
    base = rows.classes(torch.arange(50) < 40)
    novel = rows.classes(torch.arange(50) >= 40).rows().unflatten(0, (10, 30))

    def one_shot_accuracy(method):
        episodes = (updated(method, EpisodeMemory.of(novel[:, [shot]], None)) for shot in range(10))
        predicted = torch.stack([episode(novel[:, 10:].flatten(0, 1)).argmax(1) for episode in episodes])
        return (predicted == torch.arange(10).repeat_interleave(20)).double().mean()

    trained = one_shot_accuracy(fitted(f"{spec}:learning_rate=0.01", base, episodes=150))
    assert trained > one_shot_accuracy(fitted(spec, base, episodes=0)) + 0.15
    assert trained > one_shot_accuracy(fitted("prototypes", base, episodes=0)) + 0.15


def test_a_siamese_score_is_the_mean_over_a_classes_rows(data):
    rows = grouped(data.x, data.y)
    method = fitted("siamese:learning_rate=0.01:unit_means=false", rows, episodes=5)
    support = rows.rows()[:12]
    queries = torch.from_numpy(data.queries)
    by_row = updated(method, EpisodeMemory.of(support[:, None], None))(queries)
    by_class = updated(method, EpisodeMemory.of(support.unflatten(0, (4, 3)), None))(queries)
    torch.testing.assert_close(by_class, by_row.unflatten(1, (4, 3)).mean(2))


def test_unit_means_keep_a_class_of_one_row_from_taking_other_classes_queries(data):
    def wrongly_taken(spec):
        predicted = LowShotClassifier(spec, episodes=5).fit(data.x, data.y).predict(data.queries)
        return ((predicted == 9) & (data.truth != 9)).sum()

    assert wrongly_taken("siamese") < wrongly_taken("siamese:unit_means=false")


def test_maml_differentiates_through_its_steps_to_second_order():
    method = maml.MAML(3, hidden=2, inner_steps=3).double()
    method.output.normal_()
    support, queries = torch.randn(2, 4, 3, dtype=torch.float64)
    labels = torch.tensor([0, 0, 1, 1])

    def query_loss(*_weights):
        """gradcheck changes the weights in place."""
        return F.cross_entropy(method._adapt(support, labels, second_order=True).logits(queries), labels)

    with torch.enable_grad():
        assert torch.autograd.gradcheck(query_loss, tuple(method.parameters()))


def test_maml_counts_classes_equally_in_batches_of_any_size(data, monkeypatch):
    method = fitted("maml:learning_rate=0.01", grouped(data.x, data.y), episodes=3)
    queries = torch.from_numpy(data.queries)

    def scores(x, y):
        return updated(method, memory_of(method, grouped(x, y), torch.arange(10) < 8))(queries)

    expected = scores(data.x, data.y)
    monkeypatch.setattr(maml, "_SCORES_AT_ONCE", 1000)
    repeats = np.where(data.y == 9, 7, 1)
    torch.testing.assert_close(scores(data.x.repeat(repeats, 0), data.y.repeat(repeats)), expected, atol=1e-4, rtol=0)


def test_distribution_calibration_borrows_its_neighbours_statistics():
    rng = np.random.default_rng(0)
    centres = np.array([[10, 10], [13, 10], [40, 40]])
    spreads = np.array([[1, 0.2], [0.2, 0.6], [3, 3]])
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
