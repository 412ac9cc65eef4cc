"""Reads the methods that a user names, and gets each ready for the novel classes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.data.split import Benchmark, Split
from lowshot.errors import InputError
from lowshot.evaluation.fitted_method import FittedMethod
from lowshot.evaluation.learners import EstimatorLearner, Learner, MethodLearner, is_estimator
from lowshot.methods.cpaan.hyperparameters import VARIANTS
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import Choice, choose_method, method_names
from lowshot.runtime.progress import note

# Moving and scaling the features changes nothing for these, so they can be fitted to novel rows with no leak.
_NEED_NO_BASE = ("prototypes", "logistic")
# Another name for cpaan, which "all" would otherwise train twice.
_CPAAN_ALIAS = "ccov-gan"
_SAMPLINGS = ("soft", "hard", "uniform")

Choices = dict[str, Choice | EstimatorLearner]


def _is_method(spec: object) -> bool:
    return isinstance(spec, Method) or (isinstance(spec, type) and issubclass(spec, Method))


def _choose_method_or_estimator(spec: Any, recipe: str, episodes: int | None, seed: int) -> Choice | EstimatorLearner:
    if isinstance(spec, str) or _is_method(spec):
        return choose_method(spec, recipe, episodes)
    if not is_estimator(spec):
        raise InputError(f"a method must be a name, a Method, or an estimator with fit and predict; got {spec!r}")
    if isinstance(spec, type):
        raise InputError(f"give an instance of the estimator, such as {spec.__name__}(), and not its class")
    return EstimatorLearner(spec, seed)


def _specs_by_name(specs: Iterable[Any]) -> dict[str, Any]:
    """The methods under the names that results give them: text as it is, and an object by its class. "all" expands."""
    named: dict[str, Any] = {}
    for spec in specs:
        if not isinstance(spec, str):
            name = spec.__name__ if isinstance(spec, type) else type(spec).__name__
            if named.setdefault(name, spec) is not spec:
                raise InputError(f"two methods are called {name}; give a dict, with a name for each")
        elif spec == "all":
            named |= {name: name for name in method_names() if name != _CPAAN_ALIAS}
        else:
            named[spec] = spec
    return named


def choose_methods(specs: Any, recipe: str = "default", episodes: int | None = None, seed: int = 0) -> Choices:
    """Check the methods to compare.

    Args:
        specs: one method, a list of them, or a dict of them by name. Each is text that `choose_method` takes, a
            `Method` class or instance, or a scikit-learn classifier. In a list, "all" is every registered method.
        recipe: CP-AAN's settings, "default" or "paper".
        episodes: how long a method that trains does so, if not its usual number.
        seed: for estimators whose `random_state` is None.

    Returns:
        Each method, by the name that results give it.
    """
    if isinstance(specs, str) or is_estimator(specs) or not isinstance(specs, Iterable):
        specs = [specs]
    named = specs if isinstance(specs, Mapping) else _specs_by_name(specs)
    if not named:
        raise InputError("methods must name at least one method")
    for name in named:
        if not isinstance(name, str) or not name:
            raise InputError(f"each method's name must be text, got {name!r}")
    return {name: _choose_method_or_estimator(spec, recipe, episodes, seed) for name, spec in named.items()}


def add_sampling_ablation(choices: Choices) -> tuple[Choices, dict[str, str]]:
    """Add what the ablation of CP-AAN's neighbourhood batch sampling lacks.

    Args:
        choices: from `choose_methods`.

    Returns:
        Those and up to two more; and for each way of sampling, its method's name. With no CP-AAN, nothing is added.
    """
    variants = {
        name: choice
        for name, choice in choices.items()
        if isinstance(choice, Choice) and choice.name in VARIANTS and not isinstance(choice.source, Method)
    }
    if not variants:
        return choices, {}
    # The full method changes no setting of the recipe. It is preferred to the paper's lesser variants.
    name = min(variants, key=lambda name: bool(VARIANTS[variants[name].name]))
    choice = variants[name]
    extended = dict(choices)
    names = {}
    for sampling in _SAMPLINGS:
        change = {"sampling": sampling}
        wanted = replace(choice, settings=choice.settings | change, requested=choice.requested | change)
        present = [other for other in variants if variants[other] == wanted]
        names[sampling] = present[0] if present else f"{name}:sampling={sampling}"
        extended.setdefault(names[sampling], wanted)
    return extended, names


def check_base_classes(split: Split, choices: Choices) -> None:
    """Refuse methods that need more base classes than there are, before any of them trains.

    Args:
        split: the classes and rows.
        choices: from `choose_methods`.
    """
    for name, choice in choices.items():
        if isinstance(choice, Choice) and choice.min_base_classes > split.base_count:
            raise InputError(
                f"method {name!r} learns from base classes and needs {choice.min_base_classes}, but the split has "
                f"{split.base_count}; name them with --base-classes, or leave the method out"
            )


def _checkpoint_file(folder: Path, name: str) -> Path:
    """The checkpoint of the method with this name, in which characters that a file name cannot hold are escaped."""
    return folder / (quote(name.replace(":", ","), safe=",=+") + ".checkpoint")


def _fit_to_base_classes(choice: Choice, training: ClassRows, run: Run, device: torch.device) -> FittedMethod:
    if choice.name == "auto" and len(training) == 1:
        prototypes = _fit_to_base_classes(choose_method("prototypes"), training, run, device)
        return replace(prototypes, reason="one base class is too few to learn from")
    return FittedMethod.fit(choice, training, True, run, device)


def _fit_without_base_classes(
    choice: Choice, split: Split, run: Run, device: torch.device
) -> FittedMethod | MethodLearner:
    """A method that knows no class yet, or a learner if the method would learn from the rows it is fitted to."""
    if choice.name not in _NEED_NO_BASE:
        return MethodLearner(choice, run.seed, device)
    # A few rows give the features' centre and scale. The model then forgets them.
    rows = split.pool.first(2)
    model = FittedMethod.fit(choice, rows, False, run, device)
    return replace(model, memory=ClassMemory.empty(rows.dimensions, model.memory.is_base))


class _BenchmarkBaseClasses:
    """The base classes that compete in a benchmark's split. Methods train on more classes than these."""

    def __init__(self, split: Split, benchmark: Benchmark) -> None:
        self.rows = split.pool.classes(split.is_base)
        self.numbers = benchmark.split_numbers
        # On ImageNet the rows take 500 MB, so the methods that take them as they are share one copy.
        self.plain_memory: ClassMemory | None = None

    def _memory(self, method: Method) -> ClassMemory:
        """The memory of these classes for a method, with every row of them if it keeps rows."""
        empty = ClassMemory.empty(self.rows.dimensions, torch.ones(len(self.rows), dtype=torch.bool))
        prepared = method.prepared(self.rows)
        all_rows = int(self.rows.counts.max())
        if not method.keeps_rows:
            return empty.grown(prepared, 0)
        if prepared is not self.rows:
            return empty.grown(prepared, all_rows)
        if self.plain_memory is None:
            self.plain_memory = empty.grown(prepared, all_rows)
        return self.plain_memory

    def restrict(self, model: FittedMethod) -> FittedMethod:
        """A copy of `model`, which knows every training class, that has only these classes."""
        memory = self._memory(model.method)
        method = model.method.renumbered(self.numbers, model.memory.is_base).updated(memory)
        return replace(model, method=method, memory=memory)


@torch.no_grad()
def fit_to_base(split: Split, choices: Choices, run: Run, device: torch.device) -> dict[str, FittedMethod | Learner]:
    """Fit each method to the base classes alone.

    Args:
        split: the classes and rows.
        choices: from `choose_methods`.
        run: how to train. Its `checkpoint` is a folder, which gets a file for each method that can resume.
        device: where the methods run.

    Returns:
        By name, a model of the base classes; or a learner, for an estimator and for a method with no base classes.
    """
    check_base_classes(split, choices)
    folder = Path(run.checkpoint) if run.checkpoint else None
    if folder:
        folder.mkdir(exist_ok=True)
    benchmark_classes = _BenchmarkBaseClasses(split, split.benchmark) if split.benchmark else None
    fitted: dict[str, FittedMethod | Learner] = {}
    for name, choice in choices.items():
        if isinstance(choice, EstimatorLearner):
            fitted[name] = choice
        elif split.base_count == 0:
            fitted[name] = _fit_without_base_classes(choice, split, run, device)
        else:
            note(f"Fitting {name}", run.verbose)
            checkpoint = _checkpoint_file(folder, name) if folder else None
            model = _fit_to_base_classes(choice, split.training, replace(run, checkpoint=checkpoint), device)
            fitted[name] = benchmark_classes.restrict(model) if benchmark_classes else model
    return fitted
