"""The files of one evaluation, in a folder under a run's evaluations/."""

import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arobust.adapters.output_fingerprint import OutputFingerprint
from arobust.errors import DamagedError
from arobust.runs import records
from arobust.runs.provenance import Provenance
from arobust.runs.results import Results
from arobust.runtime import files


class Verdicts(NamedTuple):
    """Each test image's label, and for "clean" and each column whether the image was classified correctly."""

    labels: np.ndarray
    correct: dict[str, np.ndarray]
    targets: np.ndarray | None = None  # each image's target class, if only that counts as a success
    distances: Mapping[str, np.ndarray] = {}  # for each norm in which they were measured


class Samples(NamedTuple):
    """The first few images that one column broke, kept so that a report needs neither the data nor the model."""

    example: np.ndarray  # their indices in the test set
    original: np.ndarray
    adversarial: np.ndarray
    answer: np.ndarray  # the wrong class that the model chose


class EvaluationFolder:
    """Names, reads and writes the files of one evaluation. It is finished once results.json exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.json"
        self._settings = path / "settings.json"
        self.fingerprint = path / "signature.npz"
        self._verdicts = path / "verdicts.npz"
        self._samples = path / "samples.npz"
        self._curves = path / "curves.npz"
        self._distances = path / "distances.npz"
        self._progress = path / "progress"

    def is_started(self) -> bool:
        return self._settings.exists()

    def is_finished(self) -> bool:
        return self.results.exists()

    def start(self, provenance: Provenance, fingerprint: OutputFingerprint) -> None:
        """Stores the fingerprint, and the provenance with that fingerprint's id as its `computation`."""
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_arrays(self.fingerprint, fingerprint._asdict())
        records.write(self._settings, records.replace(provenance, computation=files.short_sha256(self.fingerprint)))

    def read_fingerprint(self, provenance: Provenance) -> OutputFingerprint:
        """Returns the output fingerprint that `provenance` names, or raises DamagedError."""
        arrays = files.read_arrays(self.fingerprint)
        if files.short_sha256(self.fingerprint) != provenance.computation:
            raise DamagedError(f"{self.fingerprint} is not the file that the evaluation stored.")
        return OutputFingerprint(*(arrays[name] for name in OutputFingerprint._fields))

    def read_settings(self) -> Provenance:
        """Returns the provenance that the evaluation was started with."""
        return records.read(self._settings, Provenance)

    def read_provenance(self) -> Provenance:
        return self.read_results() if self.is_finished() else self.read_settings()

    def update(self, **changes: str) -> None:
        """Writes the results, if there are any, and the settings again, with these fields of the provenance changed."""
        stored = records.replace(self.read_provenance(), **changes)
        records.write(
            self._settings, Provenance(**{name: getattr(stored, name) for name in Provenance.__struct_fields__})
        )
        if self.is_finished():
            records.write(self.results, stored)

    def write_results(self, results: Results) -> None:
        records.write(self.results, results)

    def read_results(self) -> Results:
        return records.read(self.results, Results)

    def write_verdicts(self, verdicts: Verdicts) -> None:
        targets = {} if verdicts.targets is None else {"target": verdicts.targets}
        files.write_arrays(self._verdicts, {"label": verdicts.labels, **targets, **verdicts.correct})

    def read_verdicts(self, results: Results) -> Verdicts:
        """Returns the verdicts. Raises DamagedError unless there is one for each image and column of `results`."""
        arrays, names = files.read_arrays(self._verdicts), ["clean", *results.columns]
        norms = [norm for norm, curve in (results.curves or {}).items() if curve.has_distances]
        distances = files.read_arrays(self._distances) if norms else {}
        for path, found, wanted in (
            (self._verdicts, arrays, {"label", *names, *["target"] * bool(results.targets_sha256)}),
            (self._distances, distances, set(norms)),
        ):
            if set(found) != wanted or any(array.shape != (results.examples,) for array in found.values()):
                raise DamagedError(f"{path} does not hold the images and columns of the results beside it.")
        return Verdicts(arrays["label"], {name: arrays[name] for name in names}, arrays.get("target"), distances)

    def write_samples(self, by_column: Mapping[str, Samples]) -> None:
        arrays = {
            f"{column}.{field}": value for column, each in by_column.items() for field, value in each._asdict().items()
        }
        files.write_arrays(self._samples, arrays)

    def read_samples(self, results: Results) -> dict[str, Samples]:
        """Returns the samples of each column that broke any image."""
        arrays = files.read_arrays(self._samples)
        whole = [name for name in results.columns if all(f"{name}.{field}" in arrays for field in Samples._fields)]
        return {name: Samples(*(arrays[f"{name}.{field}"] for field in Samples._fields)) for name in whole}

    def images(self, column: str) -> Path:
        """Returns the path of a column's adversarial images, which are in the order of the test set."""
        return self.path / "adversarial" / f"{column}.npy"

    def write_examples(self, column: str, examples: list[int]) -> None:
        """Records which test image each of the column's adversarial images was made from."""
        np.save(self._examples(column), np.array(examples, np.int64))

    def read_images(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a column's adversarial images, as a memory map, and their indices in the test set."""
        try:
            return np.load(self.images(column), mmap_mode="r"), np.load(self._examples(column))
        except (OSError, ValueError, EOFError) as error:
            raise DamagedError(f"the images of {column} are missing or damaged") from error

    def write_parameters(self, column: str, by_example: Iterable[tuple[int, np.ndarray]]) -> None:
        """Stores the parameters of a column's adversarial images, one at a time, under their examples' indices."""
        with zipfile.ZipFile(self._parameters(column), "w", zipfile.ZIP_DEFLATED) as archive:
            for example, parameters in by_example:
                with archive.open(f"{example}.npy", "w") as file:
                    np.save(file, parameters)

    def read_parameters(self, column: str, examples: np.ndarray) -> list[np.ndarray]:
        try:
            with np.load(self._parameters(column), allow_pickle=False) as archive:
                return [archive[str(example)] for example in examples]
        except (*files.ARRAY_ERRORS, KeyError) as error:
            raise DamagedError(f"the parameters of {column} are missing or damaged") from error

    def write_curves(self, verdicts: dict[str, np.ndarray], distances: dict[str, np.ndarray]) -> None:
        files.write_arrays(self._curves, verdicts)
        files.write_arrays(self._distances, distances)

    def read_curves(self) -> dict[str, np.ndarray]:
        """Returns each norm's verdicts, by (radius, image)."""
        return files.read_arrays(self._curves)

    def write_corruptions(self, source: str, by_corruption: dict[str, np.ndarray]) -> None:
        files.write_arrays(self._corruptions(source), by_corruption)

    def read_corruptions(self, source: str) -> dict[str, np.ndarray]:
        """Returns the verdicts by (severity, image) of each corruption scored so far, if they can be read."""
        try:
            return files.read_arrays(self._corruptions(source))
        except DamagedError:
            return {}

    def forget_other_corruptions(self, source: str, sha256: str) -> None:
        """Records the hash of the corrupted images, and deletes any verdicts on ones that had another hash."""
        path = self._corruptions(source).with_suffix(".sha256")
        if path.exists() and path.read_bytes() == sha256.encode():
            return
        if path.exists():
            self._corruptions(source).unlink(missing_ok=True)
        files.write_atomically(path, sha256)

    def check_progress(self) -> None:
        """Raises DamagedError if a file that an unfinished evaluation would resume from cannot be read."""
        for path in self._progress.glob("*.npz"):
            files.read_arrays(path)

    def progress(self, column: str) -> Path:
        """Returns the path at which an unfinished column saves its progress."""
        return self._progress / f"{column}.npz"

    def unsorted_images(self, column: str) -> Path:
        """Returns the path at which an unfinished column collects its adversarial images."""
        return self._progress / f"{column}.npy"

    def clear_progress(self, *, keep_curves: bool) -> None:
        """Deletes what was saved for resuming, unless `keep_curves` is set and a curve is unfinished."""
        if not (keep_curves and any(self._progress.glob("distance_*"))):
            shutil.rmtree(self._progress, ignore_errors=True)

    def _examples(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}_examples.npy"

    def _parameters(self, column: str) -> Path:
        return self.path / "adversarial" / f"{column}_parameters.npz"

    def _corruptions(self, source: str) -> Path:
        return self.path / f"corruptions_{source.split()[0]}.npz"
