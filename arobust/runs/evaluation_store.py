"""The evaluations in a workdir, each in a folder of its own, and the copy of one's results at the top."""

import contextlib
import itertools
import shutil
from pathlib import Path

from arobust.errors import DamagedError
from arobust.runs import records
from arobust.runs.evaluation_folder import EvaluationFolder
from arobust.runs.provenance import Provenance
from arobust.runs.results import Results, strongest
from arobust.runtime import files


class EvaluationStore:
    """Names, finds and moves the evaluations of the workdir `root`. It needs no training run."""

    def __init__(self, root: Path) -> None:
        self.path, self.main = root / "evaluations", root / "results.json"
        self._outdated = self.path / "outdated"

    def exists(self) -> bool:
        """Returns whether any evaluation was begun here, which tells arobust's folder from another of that name."""
        return any(folder.fingerprint.exists() for folder in self._all())

    def upgrade(self) -> None:
        """Writes every readable record again, in today's format."""
        for folder in self._all():
            with contextlib.suppress(DamagedError):
                folder.update()
        if main := self.read_main():
            records.write(self.main, main)

    def _all(self) -> list[EvaluationFolder]:
        return [EvaluationFolder(path) for parent in (self.path, self._outdated) for path in parent.glob("*/")]

    def folder(self, name: str) -> EvaluationFolder:
        return EvaluationFolder(self.path / name)

    def folders(self) -> list[EvaluationFolder]:
        """Returns the folders of all evaluations, finished or not."""
        folders = map(EvaluationFolder, sorted(self.path.glob("*")))
        return [folder for folder in folders if folder.is_started() or folder.is_finished()]

    def finished(self) -> list[EvaluationFolder]:
        return [folder for folder in self.folders() if folder.is_finished()]

    def free_folder(self, provenance: Provenance) -> EvaluationFolder:
        """Returns the folder for a new evaluation."""
        taken = {folder.path.name for folder in self.folders()}
        names = (provenance.folder_name + f"-{number}" * (number > 1) for number in itertools.count(1))
        return self.folder(next(name for name in names if name not in taken))

    def set_aside(self, folder: EvaluationFolder) -> Path:
        """Moves an evaluation to where reports do not see it, and returns its new path."""
        if (main := self.read_main()) and main.evaluation == folder.path.name:
            self.set_main(None)
        self._outdated.mkdir(exist_ok=True)
        places = (self._outdated / f"{folder.path.name}-{number}" for number in itertools.count(1))
        return folder.path.rename(next(place for place in places if not place.exists()))

    def outdated(self, provenance: Provenance) -> list[EvaluationFolder]:
        """Returns the evaluations that were set aside, and may have this provenance."""
        return [EvaluationFolder(path) for path in sorted(self._outdated.glob(f"{provenance.folder_name}-*"))]

    def bring_back(self, outdated: EvaluationFolder) -> EvaluationFolder:
        """Undoes `set_aside` for a finished evaluation, and returns its folder."""
        folder = self.free_folder(results := outdated.read_results())
        if results.evaluation != folder.path.name:
            outdated.write_results(records.replace(results, evaluation=folder.path.name))
        shutil.rmtree(folder.path, ignore_errors=True)  # A kill may have left a folder that was never started.
        outdated.path.rename(folder.path)
        return folder

    def read_main(self) -> Results | None:
        """Returns the results.json at the top of the workdir, or None if it is missing or damaged."""
        with contextlib.suppress(DamagedError):
            return records.read(self.main, Results)
        return None

    def readable_results(self) -> list[Results]:
        """Returns the results of the finished evaluations, but for any that are damaged or not valid."""
        found = []
        for folder in self.finished():
            with contextlib.suppress(DamagedError):
                found.append(folder.read_results())
        return [each for each in found if not each.invalid]

    def lead_with(self, results: Results) -> None:
        """Makes the top results.json the strongest evaluation of the weights, images and radii of `results`."""
        self.set_main(self.folder(strongest(self.readable_results(), results).evaluation))

    def set_main(self, folder: EvaluationFolder | None) -> None:
        """Copies a finished evaluation's results to the top results.json. None removes that copy."""
        if folder is None:
            self.main.unlink(missing_ok=True)
        else:
            files.write_atomically(self.main, folder.results.read_bytes())
