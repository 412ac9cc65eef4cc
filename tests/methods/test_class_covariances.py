import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot import InputError
from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan import neighbour_sampling
from lowshot.methods.cpaan.class_covariances import ClassCovariances
from lowshot.methods.registry import choose_method

CPU = torch.device("cpu")


def covariance(rows):
    centred = rows.double() - rows.double().mean(0)
    return centred.T @ centred / len(rows)


def equation_8(base_rows, generated_rows, rank):
    return torch.linalg.svdvals(covariance(base_rows) - covariance(generated_rows))[:rank].sum()


def every_pair(classes, base_classes, generated, rank):
    pairs = zip(base_classes, generated, strict=True)
    return torch.stack([torch.stack([equation_8(classes[b], rows, rank) for b in bases]) for bases, rows in pairs])


def stored(classes, generated_rows):
    counts = torch.tensor([len(rows) for rows in classes])
    return ClassCovariances(classes, counts, classes[0].shape[1], generated_rows, CPU)


@pytest.mark.parametrize(("dimensions", "in_span"), [(24, False), (96, True)])
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-3, 0.3, 1, 30]), offset=st.sampled_from([0, 10]))
def test_distances_and_gradients_match_equation_8(dimensions, in_span, seed, scale, offset):
    torch.manual_seed(seed)
    classes = [torch.randn(count, dimensions) * torch.rand(dimensions) + offset for count in (12, 30, 21)]
    generated = (scale * (torch.randn(3, 16, dimensions) + offset)).requires_grad_()
    base_classes = torch.randint(3, (3, 2))
    covariances = stored(classes, 16)
    assert (covariances.bases is not None) == in_span

    found = covariances.distances(base_classes, generated, 5)
    expected = every_pair(classes, base_classes, generated, 5)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)
    (gradient,) = torch.autograd.grad(found.sum(), generated)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), generated)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("kind", ["collapsed", "repeated", "within the span"])
def test_degenerate_generated_rows_are_still_exact(kind):
    base_rows = torch.randn(20, 96)
    generated = {
        "collapsed": torch.ones(8, 96),
        "repeated": torch.randn(2, 96).repeat(4, 1),
        "within the span": base_rows[:8].clone(),
    }[kind].requires_grad_()
    found = stored([base_rows], 8).distances(torch.tensor([[0]]), generated[None], 5).sum()
    expected = equation_8(base_rows, generated, 5)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(value, generated) for value in (found, expected)))


@pytest.mark.parametrize("dimensions", [16, 160])
def test_the_paper_recipe_trains_by_equation_9_on_whole_classes(classes, dimensions, monkeypatch):
    monkeypatch.setattr(neighbour_sampling, "_MAX_ROWS_PER_CLASS", 50)
    x, y = classes([55, 20, 30] * 3, dimensions)
    base = ClassRows.group(x, y, 9)
    method = choose_method("cpaan:recipe=paper:hidden=16").build(dimensions)
    method.space.fit(base)
    trainer = method.trainer(base, seed=0)
    trainer.prepare(0)
    episode = trainer.sampler.episode()
    points = [method.points(torch.from_numpy(x[y == label])) for label in range(9)]
    with torch.no_grad():
        # The new generator's rows are too alike to affect the distance.
        method.generator.rest[-1].weight *= 10
    generated = method.generator(episode.base_rows, episode.base_prototypes, episode.novel_prototypes).flatten(1, 2)

    # Each pair was drawn with its similarity as its chance, which is the weight that equation 9 gives it.
    expected = every_pair(points, episode.base_classes, generated, rank=10).mean()
    assert trainer.step()[-1].item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_correction_moves_the_best_spread_to_the_real_one():
    spreads = torch.linspace(0.5, 1.5, 64)
    covariances = stored([torch.randn(2000, 64) * spreads], 20)
    base_classes = torch.zeros(20, 1, dtype=torch.int64)
    sample, other_sample = torch.randn(2, 20, 20, 64) * spreads

    def best_scale():
        scales = torch.linspace(0.5, 1.5, 21).tolist()
        return min(scales, key=lambda scale: covariances.distances(base_classes, scale * other_sample, 10).sum())

    assert best_scale() < 0.8
    covariances.correct_shrinkage(base_classes, sample, 10)
    assert best_scale() == pytest.approx(1, abs=0.11)


def test_too_much_to_store_is_refused_before_any_work():
    with pytest.raises(InputError, match=r"would take 31 GiB.*covariance_loss=pooled"):
        ClassCovariances([], torch.full((2000,), 1300), 2048, 40, CPU)
