from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowshot import InputError, LowShotClassifier
from lowshot.data.classes import ClassRows
from lowshot.methods import Run
from lowshot.methods.cpaan import augmenter
from lowshot.methods.cpaan.hyperparameters import RECIPES, VARIANTS
from lowshot.methods.cpaan.meta_training import CPAANTrainer
from lowshot.methods.cpaan.neighbour_sampling import neighbour_weights
from lowshot.methods.cpaan.objective import LOSS_NAMES
from lowshot.methods.registry import Choice, choose_method
from lowshot.methods.spaces import WhitenedSpace


def make_trainer(x, y, recipe="default", **changes):
    base = ClassRows.group(x, y, y.max() + 1)
    method = Choice("cpaan", asdict(replace(RECIPES[recipe], **changes))).build(x.shape[1], seed=0)
    method.space.fit(base)
    return method.trainer(base, seed=0)


def cpaan(data, **options):
    return LowShotClassifier("cpaan:hidden=32", **{"episodes": 12, **options}).fit(data.x, data.y)


@pytest.fixture
def unbroken(data):
    """The rows that a whole run generates. Comparing with them proves something only if training has moved them."""
    rows = cpaan(data).generate(9, 20)
    assert not np.array_equal(cpaan(data, episodes=7).generate(9, 20), rows)
    return rows


@pytest.fixture
def interrupted(data, tmp_path, monkeypatch):
    """The checkpoint of a run that was stopped after 7 episodes of 12."""
    prepare = CPAANTrainer.prepare

    def prepare_or_stop(trainer, episode):
        if episode == 7:
            raise KeyboardInterrupt
        prepare(trainer, episode)

    with monkeypatch.context() as patch:
        patch.setattr(augmenter, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(CPAANTrainer, "prepare", prepare_or_stop)
        with pytest.raises(KeyboardInterrupt):
            cpaan(data, checkpoint=tmp_path / "run")
    return tmp_path / "run"


def test_a_resumed_run_equals_an_unbroken_one(data, interrupted, unbroken, capsys):
    resumed = cpaan(data, checkpoint=interrupted, verbose=True).generate(9, 20)
    shown = capsys.readouterr().err
    assert "at episode 7" in shown
    assert "12/12, 0 s left" in shown
    np.testing.assert_array_equal(resumed, unbroken)
    assert not np.array_equal(cpaan(data, random_state=1).generate(9, 20), unbroken)


def test_a_resumed_run_keeps_its_recipe_under_new_defaults(data, interrupted, unbroken, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(RECIPES, "default", replace(RECIPES["paper"], head="linear"))
    cpaan(data, checkpoint=interrupted, verbose=True).save(tmp_path / "model")
    assert "with covariance_loss=pooled as it began" in capsys.readouterr().err
    np.testing.assert_array_equal(LowShotClassifier.load(tmp_path / "model").generate(9, 20), unbroken)


def test_a_resumed_run_keeps_its_axes_where_they_would_come_out_flipped(data, interrupted, unbroken, monkeypatch):
    fit = WhitenedSpace.fit

    def flipped_fit(space, rows):
        fit(space, rows)
        space.basis = -space.basis

    monkeypatch.setattr(WhitenedSpace, "fit", flipped_fit)
    np.testing.assert_array_equal(cpaan(data, checkpoint=interrupted).generate(9, 20), unbroken)


def test_a_checkpoint_of_another_run_is_refused_and_kept(data, tmp_path):
    path = tmp_path / "run"
    cpaan(data, checkpoint=path)
    saved = path.read_bytes()
    for changes in ({"random_state": 1}, {"episodes": 13}):
        with pytest.raises(InputError, match="other data, settings or seed"):
            cpaan(data, checkpoint=path, **changes)
    data.x[data.y == 0] += 1
    with pytest.raises(InputError, match="other data, settings or seed"):
        cpaan(data, checkpoint=path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_network_learns(classes, recipe):
    trainer = make_trainer(*classes([15] * 9), recipe, hidden=32)
    before = {name: parameter.clone() for name, parameter in trainer.objective.named_parameters()}
    for episode in range(3):
        trainer.prepare(episode)
        assert trainer.step().isfinite().all()
    assert [
        name for name, parameter in trainer.objective.named_parameters() if torch.equal(parameter, before[name])
    ] == []


def translations(x, y, spec):
    """Trains on classes 0 to 8. Returns their points translated into class 9, and less their own prototypes."""
    rows = ClassRows.group(x, y, 10)
    base = rows.classes(torch.arange(10) < 9)
    method = choose_method(f"{spec}:hidden=32:learning_rate=0.005:neighbours=2:halvings=2").build(x.shape[1])
    with torch.no_grad():
        method.fit(base, Run())
        prototypes = method.points(rows.means)
        points = method.points(base.rows())
        return method.generator(points, prototypes[base.labels], prototypes[9]), points - prototypes[base.labels]


def covariance_error(generated, real):
    return ((generated.T.cov() - real.T.cov()).norm() / real.T.cov().norm()).item()


def test_the_covariance_loss_teaches_a_plain_generator_the_real_covariance(classes):
    x, y = classes([60] * 10, dimensions=6)
    spec = "c-gan:recipe=paper"
    untrained = covariance_error(*translations(x, y, f"{spec}:episodes=0"))
    without = covariance_error(*translations(x, y, f"{spec}:episodes=150"))
    for loss in ("pooled", "per-pair"):
        trained = translations(x, y, f"{spec}:episodes=150:covariance_weight=5:covariance_loss={loss}")
        assert covariance_error(*trained) < 0.4 * min(untrained, without)


def test_training_teaches_the_default_recipe_the_spread_of_each_kind_of_class():
    """Untrained, the generator only shifts rows, so sources of two kinds give every new class a blend of both."""
    labels = np.repeat(np.arange(14), [60] * 12 + [5] * 2)
    centres = np.array([[-4, 0, 0], [4, 0, 0]])
    deviations = np.array([[1, 1.5, 0.5], [1, 0.5, 1.5]])
    kinds = labels % 2
    features = np.random.default_rng(0).normal(centres[kinds], deviations[kinds])

    def spread_error(episodes):
        spec = "cpaan:hidden=32:sampling=uniform:learning_rate=0.005:halvings=2"
        model = LowShotClassifier(spec, episodes=episodes).fit(features, labels)
        generated = np.stack([model.generate(label, 500).std(0) for label in (12, 13)])
        return np.abs(np.log(generated / deviations))[:, 1:].mean()

    assert spread_error(300) < 0.85 * spread_error(0)


def test_training_lowers_the_cycle_loss(classes):
    trainer = make_trainer(*classes([30] * 9), "paper", hidden=32, episodes=60, learning_rate=0.01)
    trainer.train()
    cycle = trainer.history[:, LOSS_NAMES.index("cycle")]
    assert cycle[-10:].mean() < 0.5 * cycle[0]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, [tuple(a.shape) if isinstance(a, torch.Tensor) else None for a in args]))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("recipe", "dimensions"), [("default", 16), ("paper", 16), ("paper", 128)])
def test_a_step_has_static_shapes_and_reads_no_value(classes, recipe, dimensions):
    """What a CUDA graph needs of it."""
    trainer = make_trainer(*classes([15, 30, 12] * 3, dimensions), recipe, hidden=32)
    steps = []
    for episode in range(3):
        trainer.prepare(episode)
        with Operations() as recorded:
            trainer.step()
        steps.append(recorded.seen)
    assert steps[1] == steps[2]
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has the second tag because of boolean masks, which would change the shapes above.
    assert {op for op, _ in steps[2] if waits & set(op.tags)} <= {torch.ops.aten.index.Tensor}
    assert torch.ops.aten.lift_fresh.default not in {op for op, _ in steps[2]}


def test_episodes_keep_meta_novel_and_meta_base_apart(classes):
    sampler = make_trainer(*classes([10, 30, 11, 50, 12, 10, 25, 10, 40])).sampler
    owner = torch.repeat_interleave(sampler.counts)

    def classes_of(rows):
        return owner[(rows[..., None, :] == sampler.rows).all(-1).int().argmax(-1)]

    for seed in range(20):
        sampler.draw(seed)
        episode = sampler.episode()
        novel = classes_of(episode.novel_rows).flatten(1)
        assert (novel == novel[:, :1]).all()
        assert (classes_of(episode.base_rows) == episode.base_classes[..., None]).all()
        assert not torch.isin(episode.base_classes, novel).any()


def test_neighbour_weights_favour_near_classes_at_any_scale():
    novel, base = torch.zeros(1, 1), torch.arange(1.0, 21)[:, None]
    weights = neighbour_weights(novel, base, RECIPES["default"])[0]
    assert (weights.diff() <= 0).all()
    assert (weights[0] / weights[4]).item() == pytest.approx(np.e**2)
    torch.testing.assert_close(neighbour_weights(novel, base * 1000, RECIPES["default"])[0], weights)


def test_the_default_generator_starts_with_the_base_classes_spread(classes):
    x, y = classes([300] * 6 + [1])
    generated = LowShotClassifier("cpaan", episodes=0).fit(x, y).generate(6, 300)
    real = np.cov(x[y == 0].T)
    assert np.linalg.norm(np.cov(generated.T) - real) < 0.35 * np.linalg.norm(real)


@pytest.mark.parametrize(
    ("sampling", "expected"), [("hard", [0] + [1 / 4] * 4 + [0] * 2), ("uniform", [0] + [1 / 6] * 6)]
)
def test_other_samplings_weigh_their_classes_equally(sampling, expected):
    recipe, excluded = replace(RECIPES["default"], sampling=sampling), torch.arange(7) == 0
    weights = neighbour_weights(torch.zeros(1, 1), torch.arange(7.0)[:, None], recipe, excluded)
    assert weights[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variant", "terms", "mixture"),
    [("c-gan", 2, False), ("ccyc-gan", 3, False), ("cdeli-gan", 3, True), ("ccov-gan", 4, True)],
)
def test_each_variant_adds_its_part(classes, variant, terms, mixture):
    trainer = make_trainer(*classes([15] * 9), "paper", hidden=32, **VARIANTS[variant])
    trainer.prepare(0)
    assert (trainer.step() > 0).tolist() == [True] * terms + [False] * (4 - terms)
    assert any(p.numel() for name, p in trainer.objective.named_parameters() if name.startswith("noise")) == mixture
