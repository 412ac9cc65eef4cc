"""One step of training, the same on every device. On a GPU it never waits, and replays as one CUDA graph."""

import torch
from torch import Tensor

from lowshot.images.networks import unit_vector_layer
from lowshot.images.preprocessing import normaliser
from lowshot.orthoshot.augmentation import Episode, Labelled, augment
from lowshot.orthoshot.image_sampling import Drawn, Sampler, StepInputs
from lowshot.orthoshot.learner import Learner
from lowshot.orthoshot.processes import Process
from lowshot.runtime.devices import GraphedStep

_MOMENTUM = 0.9
_STEPS_BEFORE_CAPTURE = 3


def _can_be_captured(learner: Learner) -> bool:
    """Whether the step is known to work as a CUDA graph. torch cannot recover from a failed capture.

    A timm network may run any code, and R2-D2's solver may call MAGMA, which cannot be captured.
    """
    return unit_vector_layer(learner.network) is not None and learner.recipe.head != "r2d2"


def _make_optimiser(learner: Learner, rate: Tensor, is_captured: bool) -> torch.optim.Optimizer:
    """The recipe's optimiser. It is fused and reads `rate`, so the rate can change between a graph's replays."""
    recipe = learner.recipe
    weights = [parameter for parameter in learner.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in learner.parameters() if parameter.ndim <= 1]
    groups = [
        {"params": weights, "weight_decay": recipe.weight_decay},
        {"params": biases, "weight_decay": recipe.weight_decay if recipe.decay_biases else 0.0},
    ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(groups, rate, momentum=_MOMENTUM, nesterov=recipe.nesterov, fused=True)
    return torch.optim.AdamW(groups, rate, fused=True, capturable=is_captured)


def _episode_at(candidates: list[Episode], index: Tensor) -> Episode:
    """The candidate at `index`, a tensor [1] whose value the host never sees."""

    def pick(tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors).index_select(0, index)[0]

    def pick_batch(batches: list[Labelled]) -> Labelled:
        return Labelled(pick([batch.images for batch in batches]), pick([batch.targets for batch in batches]))

    return Episode(
        support=pick_batch([episode.support for episode in candidates]),
        queries=pick_batch([episode.queries for episode in candidates]),
        classes=candidates[0].classes,
        turns=pick([episode.turns for episode in candidates]),
    )


class TrainingStep:
    """Augments the images that were drawn, and updates the learner from them.

    Args:
        learner: it is moved to the process's device.
        sampler: gives the images.
        process: with several, their gradients are averaged.

    Attributes:
        inputs: its `draw` gives what a call takes.
        optimiser: any saved state must be loaded before the first call.
    """

    def __init__(self, learner: Learner, sampler: Sampler, process: Process) -> None:
        device = process.device
        self.learner = learner.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.process = process
        # One seed may give different roundings on different machines.
        process.average(parameter.detach() for parameter in learner.parameters())
        self.inputs = StepInputs(sampler, device)
        self._normalise = normaliser(sampler.store.preprocessing, device)
        self.rate = torch.zeros((), device=device)
        is_graphed = device.type == "cuda" and _can_be_captured(learner)
        self.optimiser = _make_optimiser(learner, self.rate, is_captured=is_graphed and process.count == 1)
        self._run = GraphedStep(self.on_device, device, _STEPS_BEFORE_CAPTURE) if is_graphed else self.on_device
        # A graph's replay reads the default generator's seed afresh. Dropout draws from that generator too.
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )

    def __call__(self, drawn: Drawn, seed: int, rate: float) -> Tensor:
        """Takes one step. It seeds the device's default generator.

        Args:
            drawn: from `inputs.draw`.
            seed: decides the augmentation.
            rate: the learning rate.

        Returns:
            [2] on the device: the task's loss and the weighted penalty, from before the update.
        """
        self.inputs.load(drawn)
        self.rate.fill_(rate)
        self._generator.manual_seed(seed)
        losses = self._run().clone()
        if self.process.count > 1:
            # The exchange stays outside the graph, and so the update must too.
            self.process.average(p.grad for p in self.learner.parameters() if p.grad is not None)
            self.optimiser.step()
        return losses

    @torch.enable_grad()
    def on_device(self) -> Tensor:
        """All that a graph holds. It reads only `inputs`, `rate` and the generator, and returns the two losses."""
        losses = self.learner(self.episode())
        self.optimiser.zero_grad()
        losses.sum().backward()
        if self.process.count == 1:
            self.optimiser.step()
        return losses.detach()

    @torch.no_grad()
    def episode(self) -> Episode:
        """Returns `inputs`, augmented. With Meta-MaxUp, it is the hardest of several augmentations."""
        recipe = self.learner.recipe
        pixels = self.inputs.pixels
        images = self._normalise(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
        candidates = [augment(images, self.inputs.classes, recipe) for _ in range(recipe.maxup)]
        if len(candidates) == 1:
            return candidates[0]
        losses = torch.stack([self.learner.task_loss(candidate) for candidate in candidates])
        return _episode_at(candidates, losses.argmax(0, keepdim=True))
