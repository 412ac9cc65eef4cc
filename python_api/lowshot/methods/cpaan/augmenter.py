"""CP-AAN as a method: a generator that translates rows of nearby base classes into a new class."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lowshot.data.classes import ClassMemory, ClassRows
from lowshot.io.checkpoint import Checkpoint, RunIdentity, SavedRun, digest
from lowshot.io.tensor_file import assembling, checksum, under
from lowshot.methods.augmenting import Augmenting
from lowshot.methods.cpaan.class_covariances import ClassCovariances
from lowshot.methods.cpaan.gan import Generator
from lowshot.methods.cpaan.hyperparameters import CPAANRecipe, version_1_settings
from lowshot.methods.cpaan.meta_training import SPACE_PREFIX, CPAANTrainer
from lowshot.methods.cpaan.neighbour_sampling import EpisodeSampler, neighbour_weights
from lowshot.methods.cpaan.objective import LOSS_NAMES, Objective
from lowshot.methods.interface import Method, Run
from lowshot.methods.spaces import PlainSpace, WhitenedSpace
from lowshot.runtime.progress import note
from lowshot.runtime.settings import as_text
from lowshot.runtime.torch_state import seeded

SECONDS_BETWEEN_CHECKPOINTS = 10.0


class CPAAN(Augmenting):
    """Fills a small class with rows of nearby base classes, translated by a generator that was trained on those.

    Args:
        dimensions: the number of features.
        settings: the fields of `CPAANRecipe`.
    """

    trains = True
    loss_names = LOSS_NAMES

    def __init__(self, dimensions: int, **settings: Any) -> None:
        super().__init__(dimensions)
        self._apply_recipe(CPAANRecipe(**settings))

    def fit(self, base: ClassRows, run: Run) -> None:
        identity = self._run_identity(base, run)
        checkpoint = Checkpoint(run.checkpoint, "checkpoint", identity, SECONDS_BETWEEN_CHECKPOINTS)
        saved = checkpoint.resume()
        if saved is None:
            super().fit(base, run)
            trainer = self.trainer(base, run.seed)
        else:
            trainer = self._resumed_trainer(base, run, saved)
        with torch.enable_grad():
            trainer.train(run.verbose, checkpoint)
        self.history = trainer.history
        self.zero_grad()

    def trainer(self, base: ClassRows, seed: int) -> CPAANTrainer:
        """Sets up training, once the space is fitted.

        Args:
            base: the prepared rows of the base classes.
            seed: for the episodes, and for the networks that only training needs.

        Returns:
            A trainer of this method's generator.
        """
        recipe = self.recipe
        sampler = EpisodeSampler(base, self.space, recipe, self.device)
        is_per_pair = recipe.covariance_weight and recipe.covariance_loss == "per-pair"
        covariances = self._base_covariances(base, sampler) if is_per_pair else None
        with seeded(seed + 1):
            objective = Objective(self.generator, base.dimensions, recipe, covariances).to(self.device)
        return CPAANTrainer(objective, sampler, seed)

    def generate(self, memory: ClassMemory, which: Tensor, count: int) -> Iterator[Tensor]:
        base_rows, base_prototypes = self.base_classes(memory)
        numbers = torch.arange(count)
        # Evenly spaced draws give each base class a number of rows in proportion to its weight.
        quantiles = ((numbers + 0.5) / count).to(self.device)
        for prototype in Method.class_centres(self, memory, which):
            weights = neighbour_weights(prototype[None], base_prototypes, self.recipe)[0]
            sources = torch.searchsorted(weights.cumsum(0), quantiles).clamp(max=len(base_prototypes) - 1).cpu()
            points = self.points(base_rows.rows(base_rows.starts[sources] + numbers % base_rows.counts[sources]))
            # The sample's chance offset from its sources' prototypes would otherwise move the new class.
            points -= (points - base_prototypes[sources]).mean(0)
            yield self.generator(points, base_prototypes[sources], prototype)

    def _apply_recipe(self, recipe: CPAANRecipe) -> None:
        """Makes every part that depends on the recipe."""
        self.recipe = recipe
        self.space = WhitenedSpace() if recipe.whitened else PlainSpace()
        self.cosine = recipe.whitened
        self.set_head(recipe.head)
        self.generator = Generator(self.dimensions, recipe)

    def _base_covariances(self, base: ClassRows, sampler: EpisodeSampler) -> ClassCovariances:
        """The covariance of each base class's points, for the per-pair loss."""
        sizes = zip(base.starts.tolist(), base.counts.tolist(), strict=True)
        classes = (self.points(base.rows(slice(start, start + count))) for start, count in sizes)
        generated_rows = self.recipe.neighbours * sampler.base_rows_per_pair
        covariances = ClassCovariances(classes, base.counts, base.dimensions, generated_rows, self.device)
        if self.recipe.shrinkage_correction:
            sampler.draw(0)
            episode = sampler.episode()
            covariances.correct_shrinkage(episode.base_classes, episode.centred_base_rows, self.recipe.rank)
        return covariances

    def _run_identity(self, base: ClassRows, run: Run) -> RunIdentity:
        """What tells this run's checkpoint from another's: the base rows, the seed and the settings."""

        def version_1_recipes() -> dict[str, dict[str, Any]]:
            settings = version_1_settings(requested)
            sample = {"means": base.means, "counts": base.counts, "rows": base.first(2).rows()}
            return {digest([checksum("", sample), settings, run.seed]): settings} if settings else {}

        # A method that was built by hand has no request, and so asks for every setting that it has.
        requested = self.requested or asdict(self.recipe)
        # Reading every row is worth it only if there is a file to tell from others.
        rows = [checksum("", {"rows": chunk}) for chunk, _ in base.chunks()] if run.checkpoint else []
        data = digest([rows, base.counts.tolist(), run.seed])
        return RunIdentity(data, requested, asdict(self.recipe), version_1_recipes)

    def _resumed_trainer(self, base: ClassRows, run: Run, saved: SavedRun) -> CPAANTrainer:
        """A trainer at the episode where a saved run stopped, with the recipe and the space that it began with."""
        assert run.checkpoint
        with assembling(run.checkpoint):
            recipe = CPAANRecipe(**saved.recipe)
        current = asdict(self.recipe)
        old_values = {key: value for key, value in asdict(recipe).items() if value != current[key]}
        if old_values:
            with seeded(run.seed):
                self._apply_recipe(recipe)
            self.to(self.device)
            self.settings |= old_values
        super().fit(base, run)
        with assembling(run.checkpoint):
            # Format 1 did not hold the space.
            if space := under(SPACE_PREFIX, saved.tensors):
                self.space.load_state_dict(space)
        trainer = self.trainer(base, run.seed)
        with assembling(run.checkpoint):
            trainer.resume(saved)
        differences = "".join(f", with {key}={as_text(value)} as it began" for key, value in old_values.items())
        note(f"Resuming from {run.checkpoint} at episode {trainer.episodes_done}{differences}", run.verbose)
        return trainer
