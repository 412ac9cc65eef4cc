"""Grows, corrects and exports a model. Each function returns a new one."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import find_base_classes
from lowshot.data.labels import encode_labels, match_labels
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import listing
from lowshot.methods.interface import Method
from lowshot.model.examples import Examples, warn_of_rows
from lowshot.model.fitting import check_two_classes, refit, with_unlabelled
from lowshot.model.head import Head
from lowshot.model.held_out_rows import training_classes
from lowshot.model.predicting import Model
from lowshot.model.unlabelled import max_unlabelled_rows
from lowshot.runtime.torch_state import standard_torch_state

# A model that is too large to keep all its rows fits its method again once they have changed by this share.
_STALE_SHARE = 0.25
_MAX_EXPORTED_VECTORS_PER_CLASS = 3


def _examples_for(model: Model, action: str) -> Examples:
    model.method_for(action)
    if model.examples is None:
        raise InputError(f"a version 1 model keeps no examples, so it cannot {action}; fit it again")
    return model.examples


def _given(model: Model, dataset: Dataset, classes: np.ndarray | None = None) -> Examples:
    return Examples.of(model.expects.features(dataset), classes, dataset.digests)


def _with_examples(model: Model, examples: Examples, has_lost_fitted_rows: bool, verbose: bool) -> Model:
    """A model of these examples. Its method is fitted again unless that is costly, and need not be done."""
    method = model.method_for("change")
    counts = examples.classes.bincount(minlength=len(model.labels))
    wanted_counts = counts * training_classes(type(method), find_base_classes(counts))
    is_stale = (wanted_counts - model.fitted_counts).abs().sum() > _STALE_SHARE * wanted_counts.sum()
    keep_method = not has_lost_fitted_rows and (method.trains or not (examples.is_kept.all() or is_stale))
    return refit(replace(model, examples=examples), keep_method, verbose)


def _regrouped(
    model: Model,
    labels: np.ndarray,
    numbers: Tensor,
    added: Examples | None,
    verbose: bool,
    has_lost_fitted_rows: bool = False,
) -> Model:
    """A model of the classes `labels`. `numbers` is each old class's place among them, or -1 to drop it."""
    check_two_classes(labels)
    count = len(labels)
    method = model.method_for("change").renumbered(numbers, model.memory.is_base)
    memory = model.memory.renumbered(numbers, count)
    is_kept = numbers >= 0
    fitted_counts = torch.zeros_like(memory.counts).index_add_(0, numbers[is_kept], model.fitted_counts[is_kept])
    renumbered = replace(model, labels=labels, method=method, memory=memory, fitted_counts=fitted_counts)
    if model.examples is None:
        warnings.warn(
            "A version 1 model keeps no examples, so its probabilities, its threshold for 'unknown' and what it "
            "learned from its base classes stay as they were. Fit it again to have them follow its classes",
            stacklevel=5,
        )
        if added is not None:
            memory = memory.grown(method.prepared(added.by_class(count)), method.examples_per_class(memory))
        return replace(renumbered, method=method.updated(memory), memory=memory, counts=memory.counts)

    examples = model.examples.renumbered(numbers, count)
    is_merged = is_kept & (numbers[is_kept].bincount(minlength=count)[numbers] > 1)
    if is_merged.any():
        old_classes = model.examples.classes[is_kept[model.examples.classes]]
        was_under_two_labels = old_classes != old_classes[examples.first_places()]
        examples = examples.where(~was_under_two_labels | examples.is_summed)
    if added is not None:
        examples = examples.joined(added)
    has_lost_fitted_rows |= bool(model.fitted_counts[~is_kept | is_merged].any())
    return _with_examples(renumbered, examples, has_lost_fitted_rows, verbose)


@standard_torch_state()
def add(model: Model, dataset: Dataset, verbose: bool = False) -> Model:
    """Adds labelled rows, of new classes or known ones."""
    model.method_for("grow")
    labels, numbers = encode_labels(np.concatenate([model.labels, model.labels_of(dataset)]))
    old_numbers = torch.from_numpy(numbers[: len(model.labels)])
    added = _given(model, dataset, numbers[len(model.labels) :])
    is_repeat = added.repeated_images()
    if model.examples is not None:
        known = model.examples.renumbered(old_numbers, len(labels))
        is_repeat |= added.matches(known, in_same_class=True)
        is_elsewhere = added.matches(known) & ~is_repeat
        warn_of_rows("Added, but the model has them under another label too", dataset, is_elsewhere)
    warn_of_rows("Counted once, since their class has them already", dataset, is_repeat)
    if is_repeat.all():
        return model
    model = replace(model, expects=model.expects.after_adding(dataset), unlabelled=model.unlabelled.recognising(added))
    return _regrouped(model, labels, old_numbers, added.where(~is_repeat), verbose)


def _without_classes(model: Model, is_kept: np.ndarray, verbose: bool, has_lost_fitted_rows: bool = False) -> Model:
    remaining = np.sort(model.labels[is_kept])
    numbers = np.where(is_kept, np.searchsorted(remaining, model.labels), -1)
    return _regrouped(model, remaining, torch.from_numpy(numbers), None, verbose, has_lost_fitted_rows)


@standard_torch_state()
def remove_classes(model: Model, labels: Any, from_text: bool = False, verbose: bool = False) -> Model:
    """Removes classes, with all that the model has of them."""
    model.method_for("lose a class")
    is_kept = np.ones(len(model.labels), dtype=bool)
    is_kept[model.class_numbers(labels, from_text)] = False
    return model if is_kept.all() else _without_classes(model, is_kept, verbose)


@standard_torch_state()
def rename_classes(model: Model, names: Mapping[Any, Any], from_text: bool = False, verbose: bool = False) -> Model:
    """Renames classes, all at once. Those that end with one name are merged."""
    model.method_for("rename a class")
    if not isinstance(names, Mapping):
        raise InputError(f"names must be a dictionary from old labels to new ones, got {type(names).__name__}")
    old_numbers = model.class_numbers(list(names), from_text)
    if len(set(old_numbers)) < len(old_numbers):
        raise InputError("names gives one class two new labels")
    if not old_numbers:
        return model
    is_kept = ~np.isin(np.arange(len(model.labels)), old_numbers)
    # When every class is renamed, numbers may become text or text numbers.
    new_labels = match_labels(list(names.values()), model.labels[is_kept], from_text)
    all_labels = np.concatenate([model.labels[is_kept], new_labels]) if is_kept.any() else new_labels
    labels, places = encode_labels(all_labels)
    numbers = torch.empty(len(model.labels), dtype=torch.int64)
    numbers[[*np.flatnonzero(is_kept).tolist(), *old_numbers]] = torch.from_numpy(places)
    return _regrouped(model, labels, numbers, None, verbose)


@standard_torch_state()
def remove_examples(model: Model, dataset: Dataset, verbose: bool = False) -> Model:
    """Removes rows, labelled or not, under whatever label the model has them. A class that is left empty goes too."""
    given = _given(model, dataset)
    examples = _examples_for(model, "lose an example").recognising(given)
    unlabelled = model.unlabelled.recognising(given)
    is_found = given.matches(examples) | given.matches(unlabelled)
    if not is_found.any():
        raise InputError("the model has none of these examples")
    warn_of_rows("Not in the model", dataset, ~is_found)
    unlabelled = unlabelled.where(~unlabelled.matches(given))
    is_gone = examples.matches(given)
    if not is_gone.any():
        return with_unlabelled(model, unlabelled)

    has_lost_fitted_rows = bool(model.fitted_counts[examples.classes[is_gone]].any())
    examples = examples.without(given, model.predictor.prepare)
    has_examples = (examples.classes.bincount(minlength=len(model.labels)) > 0).numpy()
    has_kept_rows = (examples.by_class(len(model.labels)).counts > 0).numpy()
    if (has_examples & ~has_kept_rows).any():
        label = model.labels[has_examples & ~has_kept_rows][0].item()
        raise InputError(f"that takes all the rows that are kept of class {label!r}; add others first, or fit again")
    model = replace(model, examples=examples, unlabelled=unlabelled)
    if has_examples.all():
        return _with_examples(model, examples, has_lost_fitted_rows, verbose)
    smaller = _without_classes(model, has_examples, verbose, has_lost_fitted_rows)
    warnings.warn(f"Removed, for lack of examples: {listing(model.labels[~has_examples].tolist())}", stacklevel=4)
    return smaller


@standard_torch_state()
def add_unlabelled(model: Model, dataset: Dataset) -> Model:
    """Learns from rows whose classes are not known, or from a sample of them. Their labels are not used."""
    action = "learn from unlabelled data"
    _examples_for(model, action)
    if not model.method_for(action).means_suffice:
        raise InputError(f"method {model.chosen.name!r} cannot learn from unlabelled data; 'auto' can")
    limit = max_unlabelled_rows(len(model.labels), model.expects.width)
    added = _given(model, dataset).sample(limit)
    added = added.where(~added.matches(model.unlabelled))
    return with_unlabelled(model, model.unlabelled.recognising(added).joined(added).sample(limit))


@standard_torch_state()
def remove_unlabelled(model: Model) -> Model:
    """Forgets all unlabelled rows."""
    _examples_for(model, "forget unlabelled data")
    return with_unlabelled(model, model.unlabelled.sample(0))


def _check_is_small(method: Method, model: Model) -> None:
    """Refuses a method that has no head, unless it holds little more than a prototype for each class."""
    values = sum(tensor.numel() for name, tensor in method.state_dict().items() if name != "history")
    allowed = (_MAX_EXPORTED_VECTORS_PER_CLASS - 1) * model.memory.means.numel()
    if method.keeps_rows or values > allowed:
        raise InputError(
            f"method {model.specification!r} predicts from its rows, or from a network or covariance that was fitted "
            "to them, so it cannot be exported; 'auto' can"
        )


@standard_torch_state()
def export(model: Model) -> Model:
    """A model that predicts alike, and holds no more of the rows than three vectors for each class."""
    if model.head is None and Head.of(model.predictor) is not None:
        if model.examples is None:
            raise InputError("this model is of an earlier format and keeps no examples to export from; fit it again")
        model = refit(model, keep_method=model.predictor.trains, verbose=False)
        warnings.warn(
            "This model is of an earlier format, so it was fitted again from its kept rows for the export, "
            "whose predictions may differ a little",
            stacklevel=4,
        )
    if model.head is None:
        _check_is_small(model.predictor, model)
    return replace(
        model,
        method=None if model.head else model.method,
        memory=model.memory.with_examples(model.memory.examples.first(0)),
        examples=None,
        unlabelled=model.unlabelled.sample(0),
        prediction_only=True,
    )
