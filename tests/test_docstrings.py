"""`help()` is a manual: every public call describes its arguments and its result, and its examples run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import lowshot
import lowshot.methods
import lowshot_ext
from lowshot.evaluation.intervals import Interval
from lowshot.evaluation.results import Results
from lowshot.images.backbone import Backbone
from lowshot.io.dataset import Dataset
from lowshot.model.estimate import Estimate
from lowshot.model.predicting import Predictions
from lowshot.orthoshot.training import Trained
from lowshot.reports.fit_summary import FitSummary
from lowshot.reports.prediction_tables import ClassScores

PACKAGES = (lowshot, lowshot.methods, lowshot_ext)
RESULT_TYPES = (Backbone, ClassScores, Dataset, Estimate, FitSummary, Interval, Predictions, Results, Trained)
MAIN_CALLS = """LowShotClassifier evaluate embed train_backbone Method register_method covariance ky_fan_norm
covariance_distance covariance_distance_to orthogonality_penalty OrthogonalityPenalty class_prototypes prototype_logits
prototype_log_softmax prototype_cross_entropy prototype_topk"""


def public_calls():
    exported = [getattr(package, name) for package in PACKAGES for name in package.__all__]
    for item in filter(callable, [*exported, *RESULT_TYPES]):
        yield item.__name__, item
        for name in vars(item) if inspect.isclass(item) else ():
            member = getattr(item, name) if not name.startswith("_") else None
            member = member.fget if isinstance(member, property) else member
            if inspect.isroutine(member) and getattr(member, "__module__", "").startswith("lowshot"):
                yield f"{item.__name__}.{name}", member


CALLS = dict(public_calls())


def modules_with_examples():
    for package in (lowshot, lowshot_ext):
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            if ">>> " in path.read_text():
                yield ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_and_result_is_described(name):
    call = CALLS[name]
    text = inspect.getdoc(call) or ""
    assert text
    if inspect.isclass(call) and not {"__init__", "__new__"} & set(vars(call)):
        return
    signature = inspect.signature(call.__init__ if inspect.isclass(call) and "__init__" in vars(call) else call)
    arguments = [argument for argument in signature.parameters if argument not in ("self", "cls")]
    assert [argument for argument in arguments if not re.search(rf"^\s+\**{argument}:", text, re.M)] == []
    if arguments and not inspect.isclass(call) and signature.return_annotation not in (None, "None"):
        assert re.search("^(Returns|Yields):", text, re.M)


def test_the_main_calls_have_examples():
    assert [name for name in MAIN_CALLS.split() if ">>> " not in CALLS[name].__doc__] == []


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("package", PACKAGES)
def test_dir_lists_the_public_names(package):
    assert set(package.__all__) <= set(dir(package))
