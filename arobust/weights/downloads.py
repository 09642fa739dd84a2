"""Finds the file that a source of weights names: on disk, on Hugging Face, or among RobustBench's."""

import re
from pathlib import Path
from typing import Any

from arobust.errors import UserError
from arobust.models.baselines import Baseline
from arobust.runtime import failures, files, urls
from arobust.weights import torch_files

HUB_FILE, HUB_SCHEME = "model.safetensors", "hf://"
DRIVE_URL = "https://drive.google.com/uc?id={}"


class MissingWeightsError(UserError):
    """The weights are not at the path or under the name that was given."""


def locate(source: str, offline: bool) -> Path:
    """Returns the file of a path or a Hugging Face name. With `offline`, nothing is downloaded."""
    if source.startswith(HUB_SCHEME):
        if not (parts := re.fullmatch(r"([\w.-]+/[\w.-]+(?:@[\w.-]+)?)/(.+)", source.removeprefix(HUB_SCHEME))):
            raise UserError(f"Name a file on Hugging Face as {HUB_SCHEME}OWNER/REPOSITORY/FILE.")
        return _from_the_hub(parts[1], parts[2], offline)
    urls.refuse_url("The source of the weights", source)
    path, name = Path(source).expanduser(), re.sub(r"^hf[-_]hub:", "", source)
    if path.exists():
        return path / HUB_FILE if path.is_dir() else path
    is_file_name = path.suffix in (".safetensors", *torch_files.SUFFIXES)
    if is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name) or path.parent.is_dir():
        raise MissingWeightsError(
            f"There are no weights at {source}. Give a safetensors or PyTorch file, a run, or a Hugging Face name."
        )
    return _from_the_hub(name, HUB_FILE, offline)


def _from_the_hub(name: str, wanted: str, offline: bool) -> Path:
    import huggingface_hub

    repository, _, revision = name.partition("@")
    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    paths = []
    for file in [wanted, "config.json"] if name.startswith("timm/") else [wanted]:  # Both land in one folder.
        try:
            paths.append(huggingface_hub.hf_hub_download(repository, file, local_files_only=offline, **pinned))
        except Exception as error:  # huggingface_hub passes on the errors of its HTTP library
            raise MissingWeightsError(
                f"{name} is not a local path, and its {file} could not be downloaded from Hugging Face "
                f"({failures.first_line(error)}).\nCheck the name, or download the file and give its path."
            ) from error
    return Path(paths[0])


def of_baseline(baseline: Baseline, offline: bool) -> Path:
    """Returns the file that RobustBench keeps below the current folder, or else arobust's own download of it."""
    theirs, ours = (folder / f"{baseline.path}.pt" for folder in (Path("models"), files.cache_folder() / "robustbench"))
    if theirs.is_file() or ours.is_file():
        return theirs if theirs.is_file() else ours
    url = DRIVE_URL.format(baseline.drive_id)
    advice = f"Download {url} with a browser, and save it as {theirs}."
    if offline:
        raise MissingWeightsError(f"There is no {theirs}.\n{advice}")
    torch_files.import_torch(theirs)
    try:
        import gdown

        ours.parent.mkdir(parents=True, exist_ok=True)
        gdown.download(url, str(ours), use_cookies=False)
    except ImportError as error:
        raise MissingWeightsError(
            f"There is no {theirs}, and fetching it needs `pip install gdown`.\n{advice}"
        ) from error
    except Exception as error:  # gdown passes on the errors of its HTTP library
        raise MissingWeightsError(
            f"{baseline.name} could not be fetched ({failures.first_line(error)}).\n{advice}"
        ) from error
    with ours.open("rb") as file:
        is_checkpoint = file.read(4).startswith(torch_files.FIRST_BYTES)
    if not is_checkpoint:
        ours.unlink()
        raise MissingWeightsError(f"Google Drive sent no checkpoint, as when a quota is used up.\n{advice}")
    return ours
