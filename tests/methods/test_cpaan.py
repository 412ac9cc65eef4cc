from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowshot import InputError, LowShotClassifier
from lowshot.data.classes import ClassRows
from lowshot.methods.cpaan import meta_training as trainer_module
from lowshot.methods.cpaan.hyperparameters import RECIPES, VARIANTS
from lowshot.methods.cpaan.meta_training import Trainer
from lowshot.methods.cpaan.neighbour_sampling import neighbour_weights
from lowshot.methods.cpaan.objective import LOSS_NAMES
from lowshot.methods.registry import build_method


def make_trainer(x, y, recipe="default", **changes):
    base = ClassRows.group(x, y, y.max() + 1)
    method = build_method("cpaan", x.shape[1], asdict(replace(RECIPES[recipe], **changes)))
    method.space.fit(base)
    return method.trainer(base, seed=0)


def cpaan(data, **options):
    return LowShotClassifier("cpaan", **{"episodes": 12, **options}).fit(data.x, data.y)


def test_a_resumed_run_equals_an_unbroken_one(data, tmp_path, monkeypatch, capsys):
    unbroken, prepare = cpaan(data), Trainer.prepare

    def interrupted(trainer, episode):
        if episode == 7:
            raise KeyboardInterrupt
        prepare(trainer, episode)

    with monkeypatch.context() as patch:
        patch.setattr(trainer_module, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(Trainer, "prepare", interrupted)
        with pytest.raises(KeyboardInterrupt):
            cpaan(data, checkpoint=tmp_path / "run")
    resumed = cpaan(data, checkpoint=tmp_path / "run", verbose=True)
    shown = capsys.readouterr().err
    assert "at episode 7" in shown
    assert "12/12, 0 s left" in shown
    np.testing.assert_array_equal(resumed.generate(9, 20), unbroken.generate(9, 20))
    assert not np.array_equal(cpaan(data, random_state=1).generate(9, 20), unbroken.generate(9, 20))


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


def test_the_covariance_loss_makes_a_plain_generator_keep_covariance(classes):
    def final_distance(weight):
        changes = {"hidden": 32, "learning_rate": 3e-3, "cycle_weight": 0.0, "covariance_weight": weight}
        trainer = make_trainer(*classes([60] * 9), "paper", **changes)
        terms = [trainer.prepare(episode) or trainer.step() for episode in range(400)]
        return torch.stack(terms)[-20:, LOSS_NAMES.index("covariance")].mean()

    assert final_distance(0.5) < 0.6 * final_distance(1e-9)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, [tuple(a.shape) if isinstance(a, torch.Tensor) else None for a in args]))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_has_static_shapes_and_reads_no_value(classes, recipe):
    """What a CUDA graph needs of it."""
    trainer, steps = make_trainer(*classes([15, 30, 12] * 3), recipe, hidden=32), []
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


def test_generated_rows_have_the_base_classes_spread(classes):
    x, y = classes([300] * 6 + [1])
    generated = LowShotClassifier("cpaan", episodes=30).fit(x, y).generate(6, 300)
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
