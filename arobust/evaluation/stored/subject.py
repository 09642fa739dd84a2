"""Describes a model and its test images as they are now, so that a stored evaluation can be compared with them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from arobust.adapters import modules, output_fingerprint
from arobust.adapters.classifier import Classifier
from arobust.adapters.ends import Ends
from arobust.adapters.kinds import adapt
from arobust.config import datasets
from arobust.config.schema import DataSettings
from arobust.errors import DamagedError
from arobust.evaluation import suites
from arobust.evaluation.stored.array_test_set import ArrayTestSet, TestSet
from arobust.runs import checkpoint_files, records
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.provenance import NO_TRAINING, OWN_MODEL, Part, Preprocessing


@dataclasses.dataclass(eq=False)
class Subject:
    """Holds what is evaluated."""

    model: Any  # the model, in its storable form
    test: TestSet  # the whole test set
    options: DataSettings  # how that is read and preprocessed
    classes: int  # the number of the model's logits
    randomised: bool = False  # whether the model is evaluated as a randomised one
    step: int = 0  # the training step of its weights
    checkpoints: Path | None = None  # the folder with its weights at other steps, if it has been trained
    name: str = OWN_MODEL  # the `model` of its results
    method: str = NO_TRAINING  # how it was trained
    notes: Sequence[str] = ()  # the ways in which its data is not the usual one
    attacked_size: int | None = None  # the side of the test images, if they are enlarged for the model
    test_set: str = ""  # the name of the test set, if it is not the run's own
    targets: Any = None  # the target class of each evaluated image, if only that counts as a success
    batch: int | None = None  # the only batch size that the model takes
    _images: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def classifier(self) -> Classifier:
        shape = output_fingerprint.BATCH, *self.pixels(0).shape[1:]
        return adapt(self.model, shape, randomised=self.randomised, ends=Ends(batch=self.batch))

    @functools.cached_property
    def weights_sha256(self) -> str:
        return self.classifier.weights_sha256()

    @property
    def data_dir(self) -> str | None:
        return None if isinstance(self.test, ArrayTestSet) else self.options.dir

    def pixels(self, examples: int) -> Any:
        """Returns the first `examples` test images, or all for 0, as the model sees them."""
        if isinstance(subset := self.test.first(examples), ArrayTestSet):
            return subset.images
        return datasets.test_view(self.options, subset)

    def identify_images(self, examples: int) -> dict[str, Any]:
        """Returns the fields of `Provenance` that say which the first `examples` test images are."""
        if examples not in self._images:
            subset, options = self.test.first(examples), self.options
            view = options.image_size, options.test_crop_fraction, options.exif_rotation, options.interpolation
            self._images[examples] = {
                "examples": len(subset),
                "data_sha256": subset.fingerprint(),
                "full_data_sha256": subset.full_fingerprint(),
                "preprocessing": Preprocessing(*view, self.attacked_size),
            }
        return self._images[examples]

    def as_evaluated_in(self, folder: EvaluationFolder) -> "Subject | None":
        """Returns this subject at the step that `folder` evaluates, or None if those weights are not at hand."""
        step = folder.read_results().step if folder.is_finished() else None
        if step != self.step and self.checkpoints and step in checkpoint_files.saved_steps(self.checkpoints):
            try:
                weights = checkpoint_files.read(self.checkpoints, step, ["weights"])["weights"]
            except DamagedError:
                return None
            return dataclasses.replace(
                self, model=modules.with_weights(self.model, self.classifier.place(weights)), step=step
            )
        return self if step == self.step or folder.read_provenance().weights_sha256 == self.weights_sha256 else None

    def changes_since(self, folder: EvaluationFolder) -> list[Part]:
        """Returns the parts of the folder's provenance that would be different if it were evaluated now."""
        stored = folder.read_provenance()
        now = records.replace(stored, **self.identify_images(stored.examples))
        subject = self.as_evaluated_in(folder)
        if subject and subject.weights_sha256 != stored.weights_sha256:
            now = records.replace(now, weights_sha256=subject.weights_sha256)
        elif subject:
            # A function takes a key under a randomised suite alone, so it cannot be called as another suite called it.
            can_call = isinstance(self.model, nnx.Module) or self.randomised == suites.is_randomised(stored.suite)
            if can_call and stored.computation and not folder.read_fingerprint(stored).matches(subject.classifier):
                now = records.replace(now, computation="another")
        return stored.differences(now)
