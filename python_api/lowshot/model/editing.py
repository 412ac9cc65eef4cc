"""Fits a named model to a user's data, grows it and corrects it. Each function returns a new model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import ClassRows
from lowshot.data.labels import encode_labels, match_labels
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.io.image_sets import item_name, listing
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import Choice
from lowshot.model import growth
from lowshot.model.estimate import Estimate, estimate_of
from lowshot.model.examples import Examples, row_keys
from lowshot.model.growth import GrowingModel
from lowshot.model.held_out_rows import HeldOutRows
from lowshot.model.inputs import ExpectedInput
from lowshot.model.named import NamedModel
from lowshot.runtime.torch_state import standard_torch_state


class Fit(NamedTuple):
    """A new model, and how it did on held-out rows, if any could be held out."""

    named: NamedModel
    estimate: Estimate | None
    held_out: HeldOutRows | None


def _warn_of_rows(problem: str, dataset: Dataset, rows: Tensor) -> None:
    """Names the rows under a mask, if there are any."""
    if rows.any():
        names = [item_name(dataset.items[row]) for row in rows.nonzero()[:, 0].tolist()]
        warnings.warn(f"{problem}: {listing(names)}", stacklevel=5)


def _check_two_classes(labels: np.ndarray) -> None:
    if len(labels) < 2:
        found = f"only one class, {labels[0].item()!r}" if len(labels) else "no class"
        raise InputError(f"the model would have {found}; a classifier needs two")


def _growing(named: NamedModel, action: str) -> GrowingModel:
    named.check_can_change(action)
    if named.training is None:
        raise InputError(f"a version 1 model keeps no examples, so it cannot {action}; fit it again")
    return GrowingModel(named.model, named.training)


def _with(named: NamedModel, changed: GrowingModel) -> NamedModel:
    return replace(named, model=changed.model, training=changed.training)


def classifier_parameters(method: str, random_state: int | None, recipe: str, episodes: int | None) -> dict[str, Any]:
    """The arguments that a saved model gives back to `LowShotClassifier`."""
    return {"method": method, "random_state": random_state, "recipe": recipe, "episodes": episodes}


@standard_torch_state()
def fit(dataset: Dataset, choice: Choice, run: Run, device: torch.device, parameters: dict[str, Any]) -> Fit:
    """Fits a model to labelled data. `parameters` are kept for the classifier."""
    labels, numbers = encode_labels(dataset.labelled[1])
    _check_two_classes(labels)
    examples = Examples.of(dataset.features, numbers, dataset.digests)
    is_repeat = examples.repeated_images()
    _warn_of_rows("Counted once, as copies of other images in their class", dataset, is_repeat)
    fitted = growth.fit_examples(choice, examples.where(~is_repeat), len(labels), run, device)
    named = NamedModel(fitted.model, labels, ExpectedInput.of(dataset), parameters, fitted.training)
    if fitted.held_out is None:
        return Fit(named, None, None)
    row_numbers = np.flatnonzero(~is_repeat.numpy())
    estimate = estimate_of(fitted.held_out, fitted.model.calibration.scale, labels, row_numbers)
    return Fit(named, estimate, fitted.held_out)


def _regrouped(
    named: NamedModel, labels: np.ndarray, numbers: Tensor, added: Examples | None, verbose: bool
) -> NamedModel:
    """A model of the classes `labels`. `numbers` is each old class's place among them, or -1."""
    _check_two_classes(labels)
    if named.training is not None:
        changed = growth.regroup(GrowingModel(named.model, named.training), numbers, len(labels), added, verbose)
        return replace(_with(named, changed), labels=labels)
    warnings.warn(
        "A version 1 model keeps no examples, so its probabilities, its threshold for 'unknown' and what it learned "
        "from its base classes stay as they were. Fit it again to have them follow its classes",
        stacklevel=5,
    )
    model = growth.renumbered_model(named.model, numbers, len(labels))
    memory = model.memory if added is None else model.grown_memory(added.by_class(len(labels)))
    return replace(named, model=model.with_memory(memory), labels=labels)


@standard_torch_state()
def add(named: NamedModel, dataset: Dataset, verbose: bool = False) -> NamedModel:
    """Adds labelled rows, of new classes or known ones."""
    named.check_can_change("grow")
    features = named.expects.features(dataset)
    labels, numbers = encode_labels(np.concatenate([named.labels, named.labels_of(dataset)]))
    old_numbers = torch.from_numpy(numbers[: len(named.labels)])
    added = Examples.of(features, numbers[len(named.labels) :], dataset.digests)
    is_repeat = added.repeated_images()
    if named.training is not None:
        known = named.training.examples.renumbered(old_numbers)
        is_repeat |= added.matches(known, in_same_class=True)
        is_elsewhere = added.matches(known) & ~is_repeat
        _warn_of_rows("Added, but the model has them under another label too", dataset, is_elsewhere)
    _warn_of_rows("Counted once, since their class has them already", dataset, is_repeat)
    if is_repeat.all():
        return named
    return _regrouped(named, labels, old_numbers, added.where(~is_repeat), verbose)


@standard_torch_state()
def remove_classes(named: NamedModel, labels: Any, from_text: bool = False, verbose: bool = False) -> NamedModel:
    """Removes classes, with all that the model has of them."""
    named.check_can_change("lose a class")
    is_kept = np.ones(len(named.labels), dtype=bool)
    is_kept[named.class_numbers(labels, from_text)] = False
    if is_kept.all():
        return named
    remaining = np.sort(named.labels[is_kept])
    numbers = np.where(is_kept, np.searchsorted(remaining, named.labels), -1)
    return _regrouped(named, remaining, torch.from_numpy(numbers), None, verbose)


@standard_torch_state()
def rename_classes(
    named: NamedModel, names: Mapping[Any, Any], from_text: bool = False, verbose: bool = False
) -> NamedModel:
    """Renames classes, all at once. Those that end with one name are merged."""
    named.check_can_change("rename a class")
    if not isinstance(names, Mapping):
        raise InputError(f"names must be a dictionary from old labels to new ones, got {type(names).__name__}")
    old_numbers = named.class_numbers(list(names), from_text)
    if len(set(old_numbers)) < len(old_numbers):
        raise InputError("names gives one class two new labels")
    if not old_numbers:
        return named
    is_kept = ~np.isin(np.arange(len(named.labels)), old_numbers)
    # When every class is renamed, numbers may become text or text numbers.
    new_labels = match_labels(list(names.values()), named.labels[is_kept], from_text)
    all_labels = np.concatenate([named.labels[is_kept], new_labels]) if is_kept.any() else new_labels
    labels, places = encode_labels(all_labels)
    numbers = torch.empty(len(named.labels), dtype=torch.int64)
    numbers[[*np.flatnonzero(is_kept).tolist(), *old_numbers]] = torch.from_numpy(places)
    return _regrouped(named, labels, numbers, None, verbose)


@standard_torch_state()
def remove_examples(named: NamedModel, dataset: Dataset, verbose: bool = False) -> NamedModel:
    """Removes rows, under whatever label the model has them, and from its pile. A class that is left empty goes too."""
    current = _growing(named, "lose an example")
    training = current.training
    features = named.expects.features(dataset)
    given = Examples.of(features, np.zeros(len(features), dtype=np.int64), dataset.digests)
    pile = growth.without_rows(training.pile, given.keys)
    is_found = given.matches(training.examples)
    if not is_found.any() and len(pile) == len(training.pile):
        raise InputError("the model has none of these examples")
    if len(training.pile):
        is_found |= torch.isin(given.keys, row_keys(training.pile))
    _warn_of_rows("Not in the model", dataset, ~is_found)
    named = replace(named, training=replace(training, pile=pile))

    is_gone = training.examples.matches(given)
    is_emptied = training.examples.classes[~is_gone].bincount(minlength=len(named.labels)) == 0
    if is_emptied.any():
        emptied = named.labels[is_emptied.numpy()]
        named = remove_classes(named, emptied, verbose=verbose)
        warnings.warn(f"Removed, for lack of examples: {listing(emptied.tolist())}", stacklevel=4)

    current = _growing(named, "lose an example")
    examples = current.training.examples
    sources = examples.sources_among(given)
    is_gone = sources >= 0
    has_kept_row = examples.classes[examples.is_kept & ~is_gone].bincount(minlength=len(named.labels)) > 0
    if not has_kept_row.all():
        label = named.labels[~has_kept_row.numpy()][0].item()
        raise InputError(f"that takes all the rows that are kept of class {label!r}; add others first, or fit again")
    gone = ClassRows.group(features, examples.classes[is_gone], len(named.labels))
    gone = replace(gone, order=sources[is_gone][gone.order])
    return _with(named, growth.remove_examples(current, is_gone, gone, verbose))


def check_takes_unlabelled(name: str, method_class: type[Method]) -> None:
    """Refuses a method whose classes are more than their means."""
    if not method_class.means_suffice:
        raise InputError(f"method {name!r} cannot learn from unlabelled data; 'auto' can")


@standard_torch_state()
def add_unlabelled(named: NamedModel, dataset: Dataset) -> NamedModel:
    """Learns from rows whose classes are not known. Any labels that they have are not used."""
    current = _growing(named, "learn from unlabelled data")
    check_takes_unlabelled(named.model.name, type(named.model.method))
    return _with(named, growth.add_to_pile(current, named.expects.features(dataset)))


@standard_torch_state()
def remove_unlabelled(named: NamedModel) -> NamedModel:
    """Forgets all unlabelled rows."""
    current = _growing(named, "forget unlabelled data")
    return _with(named, growth.with_pile(current, torch.empty(0, named.expects.width)))
