import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lowshot import InputError, evaluate
from lowshot.evaluation.contenders import choose_methods
from lowshot.methods import registry
from lowshot.methods.baselines.covariance_prior import CovariancePrior
from lowshot.methods.interface import Method

PROTOCOLS = [{"trials": 2}, {"ways": 5, "tasks": 5}]
BASE_CLASSES = [range(6), []]


class NearestMean:
    """Only what every estimator has."""

    def fit(self, x, y):
        self.means = np.stack([x[y == label].mean(0) for label in np.unique(y)])

    def distances(self, x):
        return np.square(x[:, None] - self.means).sum(-1)

    def predict(self, x):
        return self.distances(x).argmin(1)


class ScoredNearestMean(NearestMean, ClassifierMixin, BaseEstimator):
    def decision_function(self, x):
        return -self.distances(x)


class Same(Method):
    pass


class Contrary(Method):
    def forward(self, features):
        return -super().forward(features)


class ContraryPrior(CovariancePrior):
    def forward(self, features):
        return -super().forward(features)


class Broken(Method):
    def scores(self, points):
        return super().scores(points) * torch.nan


@pytest.mark.parametrize("base_classes", BASE_CLASSES)
def test_an_estimator_that_is_prototypes_gets_the_same_episodes(base_classes, classes):
    methods = {"prototypes": "prototypes", "mine": NearestMean()}
    results = evaluate(*classes([25] * 12), methods, base_classes=base_classes, ways=5, tasks=60)
    for shots in (1, 5):
        assert results.episodes("mine", shots).tolist() == results.episodes("prototypes", shots).tolist()
        assert 30 < results.episodes("mine", shots).mean() < 95


def test_whole_number_features_have_their_ties_broken_alike():
    x, y = load_digits(return_X_y=True)
    results = evaluate(x // 8, y, ["prototypes", NearestMean()], ways=5, shots=[1, 2], tasks=100)
    for shots in (1, 2):
        assert results.episodes("NearestMean", shots).tolist() == results.episodes("prototypes", shots).tolist()


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_an_estimator_gets_every_row_and_every_metric_among_all_classes(classes):
    x, y = classes([600] * 2 + [30] * 12, separation=0.5)
    methods = ["prototypes", ScoredNearestMean(), NearestMean(), NearestCentroid()]
    results = evaluate(x, y, methods, base_classes=range(6), shots=3, trials=2)
    for metric in results.metrics:
        expected = results.episodes("prototypes", 3, metric).tolist()
        assert results.episodes("ScoredNearestMean", 3, metric).tolist() == expected
        if metric.endswith("top-1"):
            # NearestCentroid's scores rank classes otherwise than its predictions do.
            assert results.episodes("NearestCentroid", 3, metric).tolist() == expected
            assert results.episodes("NearestMean", 3, metric).tolist() == expected
        else:
            assert f"{results.accuracy('NearestMean', 3, metric)}" == "n/a"
    assert [row["accuracy"] for row in results.to_json()["results"][-9:-8]] == [None]


def test_two_classes_are_scored_by_one_column(classes):
    estimator = make_pipeline(StandardScaler(), RidgeClassifier())
    results = evaluate(*classes([30] * 4, separation=0.3), estimator, base_classes=[0, 1], shots=5, trials=1)
    assert results.accuracy("Pipeline", 5, "novel top-1").mean < 100
    assert results.accuracy("Pipeline", 5, "novel top-5").mean == 100
    assert not hasattr(estimator[-1], "coef_")


def test_an_estimator_with_no_seed_is_given_one(classes):
    estimator = make_pipeline(DummyClassifier(strategy="uniform"))
    first, second = (evaluate(*classes([20] * 5), estimator, ways=5, shots=1, tasks=5) for _ in range(2))
    assert first.records() == second.records()
    assert estimator[0].random_state is None


@pytest.mark.parametrize("base_classes", BASE_CLASSES)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_classes_and_instances_count_with_their_own_forward(protocol, base_classes, classes):
    methods = {"prototypes": "prototypes", "class": Same, "instance": Same(16), "contrary": Contrary}
    if base_classes:
        methods["contrary prior"] = ContraryPrior
    results = evaluate(*classes([25] * 12, separation=2), methods, base_classes=base_classes, shots=5, **protocol)
    assert results.accuracy("prototypes", 5).mean > 80
    assert results.gain("class", 5) == results.gain("instance", 5) == (0, 0)
    assert all(results.accuracy(name, 5).mean < 2 for name in methods if name.startswith("contrary"))


def test_with_no_base_classes_a_method_is_fitted_to_the_shots_alone(classes):
    fitted_rows = []

    class Watched(Method):
        def fit(self, base, run):
            fitted_rows.append(sorted(base.order.tolist()))
            super().fit(base, run)

    results = evaluate(*classes([20] * 6), Watched, base_classes=[], ways=5, shots=2, tasks=3, keep_draws=True)
    assert fitted_rows == [sorted(np.ravel(draw.support)) for draw in results.draws(2)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("method", "message"),
    [(Broken, "method 'Broken': gave NaN"), (LinearRegression(), "method 'LinearRegression': its predict must give")],
)
def test_answers_that_are_no_class_are_refused(method, message, protocol, classes):
    with pytest.raises(InputError, match=message):
        evaluate(*classes([25] * 12), method, base_classes=range(6), **protocol)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([], "at least one"),
        ([NearestCentroid], r"such as NearestCentroid\(\)"),
        ([NearestCentroid(), NearestCentroid()], "give a dict"),
        ({1: "prototypes"}, "name must be text"),
        ([len], "must be a name, a Method, or an estimator"),
    ],
)
def test_what_is_no_method_is_refused(methods, message):
    with pytest.raises(InputError, match=message):
        choose_methods(methods)


def test_all_follows_the_registry(monkeypatch):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    registry.register_method("same", Same)
    assert set(choose_methods(["all"])) == {*registry.method_names()} - {"ccov-gan"} > {"same", "auto"}
