"""From labelled rows to a model. Fitting, growing and correcting all end here."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowshot.data.classes import MIN_BASE_ROWS, ClassMemory, ClassRows, find_base_classes
from lowshot.data.labels import encode_labels
from lowshot.data.near_copies import find_near_copies
from lowshot.errors import InputError
from lowshot.io.dataset import Dataset
from lowshot.methods.interface import Method, Run
from lowshot.methods.registry import Choice
from lowshot.model import auto
from lowshot.model.calibration import Calibration, best_scale, prior_scale
from lowshot.model.estimate import Estimate, estimate_of
from lowshot.model.examples import Examples, warn_of_rows
from lowshot.model.head import Head
from lowshot.model.held_out_rows import HeldOutRows, hold_out_rows, training_classes
from lowshot.model.inputs import ExpectedInput
from lowshot.model.novelty import fit_thresholds
from lowshot.model.predicting import FitOptions, Model
from lowshot.model.unlabelled import adapt_to_unlabelled
from lowshot.runtime.torch_state import standard_torch_state

# The best temperature rises with about this power of a small class's number of rows.
_SCALE_GROWTH = 0.35
_MAX_PRIOR_SCORES = 1 << 20


class _Learned(NamedTuple):
    """A fitted method that has yet to be updated to the classes, as the fields of `Model` describe it."""

    chosen: Choice
    reason: str
    method: Method
    is_base: Tensor
    fitted_counts: Tensor


def check_two_classes(labels: np.ndarray) -> None:
    """Refuses labels that would leave nothing to choose among."""
    if len(labels) < 2:
        found = f"only one class, {labels[0].item()!r}" if len(labels) else "no class"
        raise InputError(f"the model would have {found}; a classifier needs two")


def _check_base_count(choice: Choice, count: int) -> None:
    if count < choice.min_base_classes:
        raise InputError(
            f"method {choice.name!r} learns from base classes and needs {choice.min_base_classes} with {MIN_BASE_ROWS} "
            f"or more rows each, but there {'is' if count == 1 else 'are'} {count}; method 'auto' works without"
        )


def build_method(
    choice: Choice, data: ClassRows, seed: int, device: torch.device, fixed: dict[str, Any] | None = None
) -> tuple[Choice, str, Method]:
    """Makes a method that is yet to be fitted.

    Args:
        choice: the method, or "auto".
        data: rows as the user gave them, shuffled within each class.
        seed: for the method's initial weights.
        device: where to compute.
        fixed: settings that "auto" must keep.

    Returns:
        What was chosen, why, and the method.
    """
    chosen, reason = auto.decide(data, device, fixed or {}) if choice.name == "auto" else (choice, "it was asked for")
    method = chosen.build(data.dimensions, seed).to(device)
    method.check_class_count(len(data))
    return chosen, reason, method


def _with_near_copies_marked(examples: Examples, class_count: int) -> Examples:
    is_copy = examples.is_copy.clone()
    is_copy[examples.is_kept] = find_near_copies(examples.by_class(class_count), examples.keys[examples.is_kept])
    return replace(examples, is_copy=is_copy)


def _memory(method: Method, prepared: ClassRows, examples: Examples, is_base: Tensor) -> ClassMemory:
    """The classes' means over all their rows, kept or not."""
    memory = ClassMemory.empty(prepared.dimensions, is_base)
    memory = memory.grown(prepared, method.examples_per_class(memory))
    if not len(examples.sums):
        return memory
    counts = examples.classes[~examples.is_copy].bincount(minlength=len(prepared))
    sums = examples.sums + memory.means.double() * memory.counts[:, None]
    return replace(memory, means=(sums / counts[:, None]).float(), counts=counts)


def _temperature(predictor: Method, data: ClassRows, held_out: HeldOutRows | None) -> float:
    one_each = data.first(1)
    one_each = one_each.where(torch.arange(len(data)) <= _MAX_PRIOR_SCORES // len(data))
    scale = prior_scale(predictor(one_each.rows().to(predictor.device)).cpu(), one_each.labels)
    if held_out is None:
        return scale
    return best_scale(held_out.scores, held_out.labels, prior=scale) * held_out.size_ratio**_SCALE_GROWTH


def _fit_examples(
    labels: np.ndarray,
    examples: Examples,
    expects: ExpectedInput,
    options: FitOptions,
    run: Run,
    device: torch.device,
    learned: _Learned | None = None,
    fixed: dict[str, Any] | None = None,
) -> tuple[Model, HeldOutRows | None]:
    """A model of these examples. The method is fitted to them, unless it is given as `learned`."""
    examples = _with_near_copies_marked(examples, len(labels))
    counts = examples.classes.bincount(minlength=len(labels))
    data = examples.counted(len(labels), options.seed)
    if learned is None:
        is_base = find_base_classes(counts)
        _check_base_count(options.choice, int(is_base.sum()))
        chosen, reason, method = build_method(options.choice, data, options.seed, device, fixed)
        is_taught = training_classes(type(method), is_base)
        fitted_counts = counts * is_taught
        prepared = method.prepared(data)
        # A checkpoint belongs to the rows as they were given, so a method that trains gets them all, in their order.
        lesson = method.prepared(examples.by_class(len(labels)).shuffled(options.seed)) if method.trains else prepared
        method.fit(lesson if is_taught.all() else lesson.classes(is_taught), run)
        chosen = replace(chosen, settings=method.settings)  # A run that is resumed keeps the settings that it had.
    else:
        chosen, reason, method, is_base, fitted_counts = learned
        prepared = method.prepared(data)

    memory = _memory(method, prepared, examples, is_base)
    method = method.updated(memory)
    held_out = hold_out_rows(method, memory, data, fitted_to=prepared if learned is None else None)
    scale = _temperature(Head.of(method) or method, data, held_out)
    head = Head.of(method, scale)
    model = Model(
        labels=labels,
        counts=counts,
        expects=expects,
        options=options,
        chosen=chosen,
        reason=reason,
        method=method,
        head=head,
        memory=memory,
        calibration=Calibration(scale),
        thresholds=fit_thresholds(head or method, memory, prepared),
        examples=examples.bounded(len(labels), method.prepare),
        unlabelled=Examples.of(torch.empty(0, data.dimensions)),
        unlabelled_effect="",
        fitted_counts=fitted_counts,
    )
    return model, held_out


@standard_torch_state()
def fit(dataset: Dataset, options: FitOptions, run: Run, device: torch.device) -> tuple[Model, Estimate | None]:
    """Fits a model to labelled data, and says how it did on held-out rows if any could be held out."""
    labels, numbers = encode_labels(dataset.labelled[1])
    check_two_classes(labels)
    examples = Examples.of(dataset.features, numbers, dataset.digests)
    is_repeat = examples.repeated_images()
    warn_of_rows("Counted once, as copies of other images in their class", dataset, is_repeat)
    if is_repeat.any():
        examples = examples.where(~is_repeat)
    model, held_out = _fit_examples(labels, examples, ExpectedInput.of(dataset), options, run, device)
    if held_out is None:
        return model, None
    row_numbers = np.flatnonzero(~is_repeat.numpy())
    return model, estimate_of(held_out, model.calibration.scale, labels, row_numbers)


def refit(model: Model, keep_method: bool, verbose: bool) -> Model:
    """Brings the rest of a model into line with its labels, examples and unlabelled rows, which have changed.

    Args:
        model: the model with those changes.
        keep_method: whether the method keeps what it learned, and only takes in the classes.
        verbose: whether a method that trains again shows its progress.
    """
    method = model.method_for("change")
    examples = model.examples
    assert examples is not None
    learned = _Learned(model.chosen, model.reason, method, model.memory.is_base, model.fitted_counts)
    # The rows that are no longer kept were summed after `prepare`, so that cannot change.
    fixed = {name: getattr(method, name) for name in auto.PREPARATION if len(examples.sums)}
    run = Run(model.options.seed, verbose)
    refitted, _ = _fit_examples(
        model.labels,
        examples,
        model.expects,
        model.options,
        run,
        method.device,
        learned if keep_method else None,
        fixed,
    )
    return with_unlabelled(refitted, model.unlabelled) if len(model.unlabelled) else refitted


def with_unlabelled(model: Model, unlabelled: Examples) -> Model:
    """A model that has learned from these unlabelled rows, in place of any earlier ones."""
    assert model.examples is not None
    unlabelled = unlabelled.where(~unlabelled.matches(model.examples))  # A row that has been labelled leaves them.
    method = model.method_for("change").updated(model.memory)
    effect = ""
    if len(unlabelled):
        labelled = method.prepared(model.examples.counted(len(model.labels), model.options.seed))
        method, effect = adapt_to_unlabelled(
            method, model.memory, model.calibration.scale, labelled, unlabelled.rows, model.labels
        )
    head = model.head and Head.of(method, model.calibration.scale)
    return replace(model, method=method, head=head, unlabelled=unlabelled, unlabelled_effect=effect)
