import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lowshot import InputError, LowShotClassifier, evaluate
from lowshot.methods import METHODS, Method, method_names, register_method
from lowshot.methods.baselines.covariance_prior import CovariancePrior
from lowshot.methods.cpaan.augmenter import CPAAN
from lowshot.methods.registry import PLUGINS_GROUP, PLUGINS_VARIABLE, choose_method, find_method, spell

PLUGIN = """
from lowshot.methods import Method, register_method
register_method("plugged", type("Plugged", (Method,), {}))
"""


class Mine(Method):
    def __init__(self, dimensions, norm: float = 1.0, note: str = "plain"):
        super().__init__(dimensions)
        self.norm = norm
        self.offset = torch.nn.Parameter(torch.randn(()))

    def scores(self, points):
        return self.offset - torch.cdist(points, self.prototypes, p=self.norm)


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)
    sys.modules.pop("my_plugin", None)


@pytest.fixture
def _plugin(tmp_path, monkeypatch):
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    "spec", ["cpaan:sampling=hard:head=linear", "c-gan", "covariance-prior:ridge=0.5:cosine=false"]
)
def test_settings_are_spelled_as_they_are_read(spec):
    choice = choose_method(spec)
    assert spell(choice.name, choice.settings) == spec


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
        ("cpaan:recipe=papers", "recipe must be one of"),
        ("covariance-prior:ridge=nan", "ridge must be a number"),
        ("covariance-prior:ridge=0", "ridge must be a number above 0"),
        ("cpaan:head", "head must be one of prototype, linear"),
        ("auto:ridge=1", "has no settings"),
        (None, "method must be one of"),
        (dict, "method must be one of"),
    ],
)
def test_a_bad_setting_is_named(spec, message):
    with pytest.raises(InputError, match=message):
        choose_method(spec)


def test_a_registered_method_takes_settings_and_is_saved(data, tmp_path):
    register_method("mine", Mine)
    assert "mine" in method_names()
    model = LowShotClassifier("mine:norm=3:note=Any Text").fit(data.x, data.y)
    assert model.specification_ == "mine:norm=3.0:note=Any Text"
    model.save(tmp_path / "model")
    loaded = LowShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.decision_function(data.queries), model.decision_function(data.queries))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [("cpaan", Mine, "own"), ("all", Mine, "own"), ("a:b", Mine, "lower-case"), ("mine", Mine(2), "subclass")],
)
def test_a_bad_registration_is_refused(name, method, message):
    with pytest.raises(InputError, match=message):
        register_method(name, method)


def test_a_class_is_built_from_the_seed():
    choice = choose_method(Mine)
    assert (choice.name, choice.settings) == ("Mine", {"norm": 1.0, "note": "plain"})
    assert choice.build(4, seed=1).offset == choice.build(4, seed=1).offset != choice.build(4, seed=2).offset


def test_an_instance_is_copied_with_its_settings_and_weights():
    instance = Mine(4, 3.0)
    built = choose_method(instance).build(4)
    assert built.settings == {"norm": 3.0, "note": "plain"}
    assert built.offset == instance.offset
    assert built.offset is not instance.offset
    with pytest.raises(InputError, match="built for 4 features, but the data has 5"):
        choose_method(instance).build(5)
    choice = choose_method(CPAAN(4, hidden=3))
    assert choose_method(spell(choice.name, choice.settings)).build(4).recipe == CPAAN(4, hidden=3).recipe


def test_a_model_of_an_unregistered_class_loads_once_it_is_registered(data, tmp_path):
    model = LowShotClassifier(Mine(16, norm=3)).fit(data.x, data.y)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="call register_method"):
        LowShotClassifier.load(tmp_path / "model")
    register_method("mine", Mine)
    loaded = LowShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.decision_function(data.queries), model.decision_function(data.queries))


@pytest.mark.usefixtures("_plugin")
def test_a_plugin_is_found_through_the_environment(monkeypatch):
    monkeypatch.setenv(PLUGINS_VARIABLE, "my_plugin")
    assert choose_method("plugged").method_class.__name__ == "Plugged"
    monkeypatch.setenv(PLUGINS_VARIABLE, "my_plugin,missing_plugin")
    with pytest.raises(InputError, match="'missing_plugin' cannot be imported"):
        method_names()


@pytest.mark.usefixtures("_plugin")
def test_a_plugin_is_found_through_an_entry_point(tmp_path):
    metadata = tmp_path / "my_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{PLUGINS_GROUP}]\nmine = my_plugin\n")
    assert find_method("plugged").__name__ == "Plugged"


@pytest.mark.usefixtures("_plugin")
@pytest.mark.parametrize("name", ["my_plugin", "my_plugin:Plugged", "my_plugin.Plugged"])
def test_a_name_never_causes_an_import(name):
    for look_up in (find_method, choose_method):
        with pytest.raises(InputError):
            look_up(name)
    assert "my_plugin" not in sys.modules


def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(program, {"__name__": "__main__"})
    assert "minkowski:norm=3" in capsys.readouterr().out


def test_only_a_class_that_says_so_keeps_means_suffice():
    mixin = type("Mixin", (), {"scores": Mine.scores})
    assert type("Renamed", (CovariancePrior,), {"fit": Method.fit}).means_suffice
    assert type("Promised", (Mine,), {"means_suffice": True}).means_suffice
    assert not type("Child", (Mine,), {}).means_suffice
    assert not type("Mixed", (mixin, CovariancePrior), {}).means_suffice
    assert not type("Both", (CovariancePrior, Mine), {}).means_suffice


# Each throws away what tells the classes apart, so accuracy falls to chance if it counts.
BLINDING = SimpleNamespace(
    forward=lambda self, features: 0 * Method.forward(self, features),
    prepare=lambda self, features: 0 * features,
    points=lambda self, prepared: 0 * Method.points(self, prepared),
    scores=lambda self, points: 0 * Method.scores(self, points),
    class_centres=lambda self, memory, which: 0 * Method.class_centres(self, memory, which),
)


@pytest.mark.parametrize("parent", [Method, CovariancePrior])
@pytest.mark.parametrize("step", vars(BLINDING))
def test_an_override_counts_in_every_protocol(classes, parent, step):
    x, y = classes([25] * 9, separation=3)
    register_method("seeing", type("Seeing", (parent,), {}))
    register_method("blind", type("Blind", (parent,), {step: getattr(BLINDING, step)}))
    common = {"methods": ["seeing", "blind"], "base_classes": range(4), "shots": [5]}
    for options, metric in (({"ways": 5, "tasks": 5}, "accuracy"), ({"trials": 1}, "novel top-1")):
        results = evaluate(x, y, **common, **options)
        assert results.accuracy("seeing", 5, metric).mean > 90
        assert results.accuracy("blind", 5, metric).mean == pytest.approx(20)
    assert len(set(LowShotClassifier("blind").fit(x, y).predict(x))) == 1
