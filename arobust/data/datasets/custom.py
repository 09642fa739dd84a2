"""Loads the user's own images, from class folders or from NumPy's files."""

from pathlib import Path

from arobust.data.formats import class_folders, npy_pair, tiny_imagenet
from arobust.data.formats.image_decoding import is_hidden
from arobust.data.formats.image_index import labelled
from arobust.data.formats.npz import read_arrays
from arobust.data.split import Split, SplitName
from arobust.errors import UserError

LAYOUTS = "a folder with train/ and val/, validation/ or test/, each of class folders, or at an .npz file"

_FOLDER_NAMES: dict[SplitName, tuple[str, ...]] = {
    "train": class_folders.TRAIN_NAMES,
    "test": class_folders.TEST_NAMES + class_folders.VALIDATION_NAMES,
}
# Names of a lone folder that only holds the unlabelled images of a split, as test/images/ does in Tiny ImageNet.
_UNLABELLED_NAMES = ("images", "test", "unknown", "unlabeled", "unlabelled")
# Other formats in which data sets are published, each with a function that reads it.
_OTHER_FORMATS = {
    ".mat": ("MATLAB", "scipy.io.loadmat"),
    ".parquet": ("Parquet", "datasets.load_dataset"),
    ".arrow": ("Arrow", "datasets.load_from_disk"),
    ".h5": ("HDF5", "h5py.File"),
    ".hdf5": ("HDF5", "h5py.File"),
    ".npy": ("unpaired .npy", "numpy.load"),
    ".pt": ("PyTorch", "torch.load"),
}


def load_custom(path: Path, split: SplitName) -> Split:
    """Loads a split from `path`: an `.npz` file or a pair of `.npy` files, their folder, or one of split folders."""
    if path.is_file():
        if pairs := npy_pair.find_pairs(path):
            return npy_pair.read_pair(pairs, split)
        try:
            return read_arrays(path, split)
        except UserError:
            _refuse_other_formats([path])
            raise
    if class_folders.named(path, class_folders.SPLIT_NAMES):
        return _read_folders(path, split)
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and not is_hidden(file.name))
    if len(files) > 1:
        raise UserError(
            f"{path} holds {len(files)} .npz files, such as {files[0].name} and {files[1].name}.\n"
            "Point --config.data.dir at the one that has both splits."
        )
    if not files:
        if pairs := npy_pair.find_pairs(path):
            return npy_pair.read_pair(pairs, split)
        _refuse_other_formats(sorted([*path.iterdir(), *path.glob("data/*")]))  # The Hugging Face Hub uses data/.
        raise _layout_error(
            path, f"{path} has no folders for the splits and no .npz file.\nPoint --config.data.dir at {LAYOUTS}."
        )
    return read_arrays(files[0], split)


def _refuse_other_formats(files: list[Path]) -> None:
    if file := next((each for each in files if each.suffix.lower() in _OTHER_FORMATS), None):
        kind, reader = _OTHER_FORMATS[file.suffix.lower()]
        raise UserError(
            f"arobust does not read {kind} files, such as {file}.\nRead the data with {reader}, and save it in class "
            "folders, or with numpy.savez as x_train, y_train, x_test and y_test, with labels from 0."
        )


def _read_folders(root: Path, split: SplitName) -> Split:
    candidates = class_folders.named(root, _FOLDER_NAMES[split])
    if not candidates:
        wanted = "train/" if split == "train" else "val/, validation/ or test/"
        raise _layout_error(root, f"{root} has no {wanted} folder.\nAdd one, with a folder of images for each class.")
    training_classes = class_folders.training_classes(root)
    # A competition's test folder is often unlabelled, beside a labelled validation folder.
    folder = next((each for each in candidates if _is_labelled(each, training_classes)), None)
    if folder is None:
        raise class_folders.no_classes_error(candidates)
    found = class_folders.read_classes(folder)
    found.check(class_folders.CHECKED_FILES)
    try:
        data = labelled(found, training_classes or found.class_names())
    except UserError as error:
        raise _layout_error(root, str(error)) from error
    return data.with_notes(*class_folders.training_notes(root))


def _is_labelled(folder: Path, training_classes: tuple[str, ...]) -> bool:
    """Tells whether a split's folder gives its images classes, rather than holding them all in one subfolder."""
    if not class_folders.has_classes(folder):
        return False
    first, *others = class_folders.classes_in(folder)
    is_unlabelled = not others and first.lower() in _UNLABELLED_NAMES and not class_folders.has_classes(folder / first)
    return not is_unlabelled or first in training_classes or (folder / tiny_imagenet.ANNOTATIONS).is_file()


def _layout_error(root: Path, message: str) -> UserError:
    """Returns an error that also mentions any dangling link or empty class in `root`, which may be the real cause."""
    return UserError("\n".join([*(note.text for note in class_folders.training_notes(root)), message]))
