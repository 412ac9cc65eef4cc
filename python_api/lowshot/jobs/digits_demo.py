"""The demo, on scikit-learn's digits: a model grows and learns from unlabelled rows, and methods are compared."""

import copy
from collections.abc import Iterator

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from lowshot.api.classifier import Classifier
from lowshot.data.split import make_split
from lowshot.evaluation.compare import compare
from lowshot.evaluation.contenders import choose_methods, fit_to_base
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.io.atomic import PathLike, check_writable
from lowshot.methods.interface import Run
from lowshot.reports.digits_picture import draw_digits
from lowshot.runtime.devices import choose_device
from lowshot.runtime.torch_state import standard_torch_state

_FIRST_NEW_DIGIT = 6
_DRAWS = 10
_SUGGESTIONS = 8
_SHOTS = (1, 5)
_TRIALS = 40


def _grow(seed: int, device: str) -> Iterator[str]:
    """Tells, line by line, what each step does for a model's accuracy."""
    features, queries, digits, truth = train_test_split(*load_digits(return_X_y=True), random_state=seed)
    is_base = digits < _FIRST_NEW_DIGIT
    base_model = Classifier(random_state=seed, device=device).fit(features[is_base], digits[is_base])
    yield f"Fitted to {is_base.sum()} examples of 0 to 5, auto chose {base_model.specification_}."

    def accuracies(model: Classifier) -> tuple[float, float]:
        is_right = model.predict(queries) == truth
        return is_right[truth >= _FIRST_NEW_DIGIT].mean(), is_right.mean()

    rng = np.random.default_rng(seed)
    draws = []
    for _ in range(_DRAWS):
        shots = [rng.choice(np.flatnonzero(digits == digit)) for digit in range(_FIRST_NEW_DIGIT, 10)]
        unlabelled = np.setdiff1d(np.flatnonzero(~is_base), shots)
        model = copy.deepcopy(base_model)
        steps = [accuracies(model)]
        steps.append(accuracies(model.add_classes(features[shots], digits[shots])))
        steps.append(accuracies(model.add_unlabelled(features[unlabelled])))
        asked = unlabelled[model.suggest(features[unlabelled], _SUGGESTIONS)]
        steps.append(accuracies(model.add_classes(features[asked], digits[asked])))
        draws.append(steps)
    titles = (
        "fit",
        "add_classes: one example each of 6 to 9",
        f"add_unlabelled: {len(unlabelled)} more, with no labels",
        f"suggest: {_SUGGESTIONS} of those, then labelled",
    )
    yield f"\n{f'Accuracy, over {_DRAWS} draws':44}{'6 to 9':>8}{'all':>8}"
    for title, (on_new, on_all) in zip(titles, np.mean(draws, 0), strict=True):
        yield f"  {title:42}{on_new:8.1%}{on_all:8.1%}"


@standard_torch_state()
def _compare_methods(picture: PathLike, episodes: int, seed: int, device: str, verbose: bool) -> str:
    """Compares three methods on the new digits, draws what CP-AAN generates, and returns the table."""
    split = make_split(load_digits(return_X_y=True), np.arange(_FIRST_NEW_DIGIT), max(_SHOTS), seed)
    run = Run(seed, verbose)
    choices = choose_methods(["prototypes", "auto", "cpaan"], episodes=episodes)
    models = fit_to_base(split, choices, run, choose_device(device))
    generator = models["cpaan"]
    assert isinstance(generator, FittedMethod)
    draw_digits(picture, generator, split, seed)
    return str(compare(models, split, _SHOTS, _TRIALS, run))


def demo(
    picture: PathLike, episodes: int = 600, seed: int = 0, device: str = "auto", verbose: bool = False
) -> Iterator[str]:
    """Learns the digits 6 to 9 from a few examples and from unlabelled ones, given many of 0 to 5.

    Args:
        picture: the PNG file in which to draw the digits that CP-AAN generates.
        episodes: how long CP-AAN trains.
        seed: for the split, the shots and the training.
        device: "auto", "cpu", "cuda" or "cuda:N".
        verbose: whether to show progress on standard error.

    Yields:
        Text to print, as each step ends.
    """
    check_writable(picture, ending=".png")
    yield "Handwritten digits (UCI, by Alpaydin and Kaynak): 0 to 5 are base classes, and 6 to 9 are novel."
    yield from _grow(seed, device)
    yield "\n" + _compare_methods(picture, episodes, seed, device, verbose)
