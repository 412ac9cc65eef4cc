"""Changes a model's classes and examples, and leaves it as a fit to the same rows would."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowshot.data.arrays import Features
from lowshot.data.classes import ClassMemory, ClassRows, find_base_classes
from lowshot.methods.interface import Run
from lowshot.methods.registry import Choice
from lowshot.model import auto
from lowshot.model.examples import Examples, row_keys, sample_rows
from lowshot.model.fitted import Model
from lowshot.model.fitting import calibrate, check_base_count, fit_model
from lowshot.model.held_out_rows import HeldOutRows, training_classes
from lowshot.model.unlabelled import adapt_to_pile, max_pile_rows

# Up to so many rows, a fit takes a second or two, and any change to its rows is worth another.
_MAX_ROWS_TO_ALWAYS_REFIT = 1000
# With more, the method is fitted again once its rows have changed by this share.
_STALE_SHARE = 0.25
# Up to so many rows, a method does better on its own rows than on new ones, so calibration must fit it without them.
_MAX_ROWS_TO_REFIT_FOLDS = 5000


@dataclass(frozen=True)
class TrainingData:
    """What a model keeps so that it can be fitted again.

    Attributes:
        choice: the method as the user asked for it, which may be "auto".
        seed: the user's.
        examples: the labelled rows.
        fitted_counts: [classes], how many of each one's rows the method was last fitted to.
        pile: [rows, D], a sample of the unlabelled rows.
    """

    choice: Choice
    seed: int
    examples: Examples
    fitted_counts: Tensor
    pile: Tensor


@dataclass(frozen=True)
class GrowingModel:
    """A model with its training data, and the rows that were held out if it has just been calibrated."""

    model: Model
    training: TrainingData
    held_out: HeldOutRows | None = None


def _fitted_counts(memory: ClassMemory) -> Tensor:
    return memory.counts * training_classes(memory.is_base)


def without_rows(pile: Tensor, keys: Tensor) -> Tensor:
    """The rows of a pile that have none of these keys."""
    return pile[~torch.isin(row_keys(pile), keys)] if len(pile) else pile


def _finished(model: Model, training: TrainingData, held_out: HeldOutRows | None) -> GrowingModel:
    """Bounds the rows that are kept, and learns from the pile."""
    pile = without_rows(training.pile, training.examples.keys)  # A row that has been labelled leaves the pile.
    training = replace(training, examples=training.examples.bounded(), pile=pile)
    if len(pile):
        examples = training.examples.by_class(len(model.memory.counts))
        method = adapt_to_pile(model.method, model.memory, model.calibration, examples, pile)
        model = replace(model, method=method)
    return GrowingModel(model, training, held_out)


def fit_examples(
    choice: Choice, examples: Examples, class_count: int, run: Run, device: torch.device, pile: Tensor | None = None
) -> GrowingModel:
    """Fits a model to examples that all have their rows, and perhaps to a pile."""
    data = examples.by_class(class_count)
    is_base = find_base_classes(data.counts)
    check_base_count(choice, int(is_base.sum()))
    model, held_out = fit_model(choice, data, is_base, run, device)
    pile = torch.empty(0, data.dimensions) if pile is None else pile
    return _finished(model, TrainingData(choice, run.seed, examples, _fitted_counts(model.memory), pile), held_out)


def renumbered_model(model: Model, numbers: Tensor, count: int) -> Model:
    """A model whose memory and base classes are renumbered, as by `ClassMemory.renumbered`. It needs an update."""
    memory = model.memory.renumbered(numbers, count)
    old_places = {number: place for place, number in enumerate(numbers[model.memory.is_base].tolist())}
    sources = [old_places[number] for number in memory.is_base.nonzero()[:, 0].tolist()]
    method = model.method.copy()
    for name in method.base_class_buffers:
        if len(buffer := getattr(method, name)):
            setattr(method, name, buffer[sources])
    return replace(model, method=method, memory=memory)


def _refitted(model: Model, training: TrainingData, search: bool, verbose: bool) -> GrowingModel:
    """Fits the method again. Without `search`, "auto" keeps its settings."""
    class_count = len(model.memory.counts)
    run = Run(training.seed, verbose)
    if search and training.examples.is_kept.all():
        return fit_examples(training.choice, training.examples, class_count, run, model.method.device, training.pile)
    is_base = find_base_classes(model.memory.counts)
    check_base_count(training.choice, int(is_base.sum()))
    settings = model.method.settings
    keeps_settings = training.choice.name == "auto" and not search
    # The means of rows that are no longer kept were taken after `prepare`, so that cannot change.
    fixed = {name: settings[name] for name in auto.PREPARATION if name in settings}
    refitted, held_out = fit_model(
        Choice(model.name, settings) if keeps_settings else training.choice,
        training.examples.by_class(class_count),
        is_base,
        run,
        model.method.device,
        memory=model.memory,
        fixed=fixed,
    )
    if keeps_settings:
        calibration = replace(model.calibration, scale=refitted.calibration.scale)
        refitted = replace(refitted, reason=model.reason, calibration=calibration)
    return _finished(refitted, replace(training, fitted_counts=_fitted_counts(refitted.memory)), held_out)


def _revised(model: Model, training: TrainingData, must_refit: bool, verbose: bool) -> GrowingModel:
    """Brings the method and its calibration into line with a memory and examples that have changed.

    `must_refit` says that rows which the method was fitted to are gone, or have moved.
    """
    memory = model.memory
    wanted_counts = _fitted_counts(replace(memory, is_base=find_base_classes(memory.counts)))
    row_count = int(wanted_counts.sum())
    changed_rows = int((wanted_counts - training.fitted_counts).abs().sum())
    is_small = row_count <= _MAX_ROWS_TO_ALWAYS_REFIT
    is_stale = changed_rows > (0 if is_small else _STALE_SHARE * row_count)
    if must_refit or (is_stale and not model.method.trains):
        return _refitted(model, training, search=is_stale or is_small, verbose=verbose)
    data = training.examples.by_class(len(memory.counts)).shuffled(training.seed)
    model, held_out = calibrate(model.with_memory(memory), data, refit=row_count <= _MAX_ROWS_TO_REFIT_FOLDS)
    return _finished(model, training, held_out)


def regroup(
    current: GrowingModel, numbers: Tensor, count: int, added: Examples | None = None, verbose: bool = False
) -> GrowingModel:
    """Renumbers, merges and drops classes, and adds examples.

    Args:
        current: the model, which stays as it is.
        numbers: [classes], each one's new number, or -1 to drop it.
        count: the new number of classes.
        added: new examples, with the new numbers.
        verbose: whether a method that trains again shows its progress.
    """
    training = current.training
    model = renumbered_model(current.model, numbers, count)
    examples = training.examples.renumbered(numbers)
    is_kept = numbers >= 0
    is_merged = is_kept & (numbers[is_kept].bincount(minlength=count)[numbers] > 1)
    must_refit = bool(training.fitted_counts[~is_kept | is_merged].any())
    fitted_counts = torch.zeros(count, dtype=torch.int64)
    fitted_counts.index_add_(0, numbers[is_kept], training.fitted_counts[is_kept])
    if added is not None:
        model = replace(model, memory=model.grown_memory(added.by_class(count)))
        examples = examples.joined(added)
    return _revised(model, replace(training, examples=examples, fitted_counts=fitted_counts), must_refit, verbose)


def remove_examples(current: GrowingModel, is_gone: Tensor, gone: ClassRows, verbose: bool = False) -> GrowingModel:
    """Takes examples out. Each class must still have a kept row afterwards.

    Args:
        current: the model, which stays as it is.
        is_gone: a mask of its examples.
        gone: their rows, by class.
        verbose: whether a method that trains again shows its progress.
    """
    model = current.model
    method = model.method
    examples = current.training.examples.where(~is_gone)
    kept = method.prepared(examples.by_class(len(gone)))
    memory = model.memory.without(method.prepared(gone))
    # Subtracting leaves a trace in the last bits, so a class that has all its rows gets their plain mean.
    is_whole = kept.counts == memory.counts
    memory = replace(memory, means=torch.where(is_whole[:, None], kept.means, memory.means))
    memory = memory.with_examples(kept.first(method.examples_per_class(memory)))
    must_refit = bool((current.training.fitted_counts * gone.counts).any())
    return _revised(replace(model, memory=memory), replace(current.training, examples=examples), must_refit, verbose)


def with_pile(current: GrowingModel, pile: Tensor) -> GrowingModel:
    """Learns from these unlabelled rows, in place of any earlier ones."""
    model = current.model.with_memory(current.model.memory)
    return _finished(model, replace(current.training, pile=pile), current.held_out)


def add_to_pile(current: GrowingModel, features: Features) -> GrowingModel:
    """Learns from more unlabelled rows, or from a sample of them all if they are too many."""
    limit = max_pile_rows(*current.model.memory.means.shape)
    both = torch.cat([current.training.pile, sample_rows(features, limit)])
    return with_pile(current, sample_rows(both, limit))
