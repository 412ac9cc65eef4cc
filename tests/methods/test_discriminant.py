"""The discriminant against plain float64 formulas, with every inverse taken in full."""

import numpy as np
import pytest
import torch

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.methods import Run
from lowshot.methods.discriminant import Discriminant

COUNTS = [6, 5, 3, 2, 1]
both_forms = pytest.mark.parametrize("dimensions", [4, 12, 90])


def fitted(x, y, cosine):
    rows = ClassRows.group(x, y, len(COUNTS))
    method = Discriminant(x.shape[1], cosine=cosine)
    method.fit(rows, Run())
    memory = ClassMemory.empty(x.shape[1], torch.zeros(len(COUNTS), dtype=torch.bool)).grown(rows, 0)
    return method.updated(memory), rows


def means_and_scatter(x, y):
    means = np.stack([x[y == label].mean(0, dtype=np.float64) for label in range(len(COUNTS))])
    return means, (x - means[y]).T @ (x - means[y])


def metric(method, scatter, strength):
    space = method.space
    return np.linalg.inv(np.eye(len(scatter)) + scatter / strength) * (space.scale / space.unit).item() ** 2


def usual_strength(scatter):
    return np.trace(scatter) / len(scatter) * (0.9 + 0.5 * len(scatter) / (sum(COUNTS) - len(COUNTS)))


@both_forms
def test_distances_are_mahalanobis_under_the_ridge(dimensions, classes):
    (x, y), (queries, _) = classes(COUNTS, dimensions), classes([3] * 5, dimensions, seed=1)
    method, _ = fitted(x, y, cosine=False)
    means, scatter = means_and_scatter(x, y)
    steps = queries[:, None] - means
    expected = dimensions / np.array(COUNTS) - (steps @ metric(method, scatter, usual_strength(scatter)) * steps).sum(2)
    np.testing.assert_allclose(method(torch.from_numpy(queries)), expected, rtol=1e-4, atol=1e-3)


@both_forms
def test_each_mean_is_shrunk_by_a_prior_from_the_other_classes(dimensions, classes):
    method, rows = fitted(*classes(COUNTS, dimensions), cosine=True)
    means = method.points(rows.means).double().numpy()
    trust = np.array(COUNTS) / (np.array(COUNTS) + 20)
    for label, count in enumerate(COUNTS):
        shares = trust / trust.sum() * (np.arange(5) != label)
        prior = means.T * shares @ means + method.floor.item() * np.eye(dimensions)
        posterior = prior @ np.linalg.solve(prior + 1.5 / count * np.eye(dimensions), means[label])
        np.testing.assert_allclose(method.prototypes[label], posterior / np.linalg.norm(posterior), atol=1e-4)


@both_forms
@pytest.mark.parametrize("cosine", [False, True])
def test_leaving_one_out_equals_fitting_without_the_row(cosine, dimensions, classes):
    x, y = classes(COUNTS, dimensions)
    method, rows = fitted(x, y, cosine)
    queries = rows.where(rows.labels < 4)
    strength = usual_strength(means_and_scatter(x, y)[1])
    weights = method.space.centre_weights.double().numpy()
    for row, found in zip(queries.order.tolist(), method.leave_one_out(rows, queries).numpy(), strict=True):
        is_own = np.arange(5) == y[row]
        means, scatter = means_and_scatter(np.delete(x, row, 0), np.delete(y, row))
        inner = metric(method, scatter, strength)
        centred = means - weights @ means
        products = centred @ inner @ (x[row] - weights @ means)
        squares = (centred @ inner * centred).sum(1)
        counts = np.array(COUNTS) - is_own
        if cosine:
            surplus = is_own * dimensions * (1 - weights) ** 2 * (1 / counts - 1 / (counts + 1))
            expected = products / np.sqrt(np.maximum(squares - surplus, squares / 2))
        else:
            expected = 2 * products - squares + dimensions / counts
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


def test_sharpening_helps_large_classes_and_leaves_small_ones_alone(classes):
    (x, y), (queries, truth) = (classes([300] * 4 + [2], seed=seed, separation=0.3) for seed in (0, 1))
    rows = ClassRows.group(x, y, 5)
    memory = ClassMemory.empty(16, torch.zeros(5, dtype=torch.bool)).grown(rows, 0)
    method = Discriminant(16)
    method.fit(rows, Run())
    sharpened = method.updated(memory)
    method.moves = torch.zeros_like(method.moves)
    plain = method.updated(memory)
    hits = [(each(torch.from_numpy(queries))[:, :4].argmax(1).numpy() == truth).mean() for each in (plain, sharpened)]
    assert hits[1] > hits[0] + 0.01
    assert torch.equal(sharpened.prototypes[4], plain.prototypes[4])
