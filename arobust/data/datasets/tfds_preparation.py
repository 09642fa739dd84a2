"""Has tensorflow-datasets (TFDS) download and prepare a data set, which needs TensorFlow.

That happens in a child process, which runs `main`, so that TensorFlow does not take a GPU's memory from JAX.
"""

import contextlib
import logging
import os
import subprocess
import sys
from pathlib import Path

from arobust.data.formats import tfds_directory
from arobust.errors import UserError, unknown

logger = logging.getLogger(__name__)

# TFDS's builders for these unpickle a file from the data folder, which somebody else's run may have chosen.
_UNPICKLING = ("cifar10_n", "cifar100_n")


def prepare(dataset: str, config: str, version: str, root: Path) -> Path:
    """Prepares a data set under `root`, and returns its version's folder. An empty config or version is the default."""
    if dataset in _UNPICKLING:
        raise UserError(
            f"Preparing {dataset} unpickles a file in {root}, which could run code.\n"
            f"If you trust that folder, prepare it yourself with `tfds build {dataset} --data_dir=FOLDER`."
        )
    logger.info("Preparing %s in %s with tensorflow-datasets. This is done once.", dataset, root)
    program = f"import sys, {__name__} as module; sys.exit(module.main())"
    child = subprocess.run(
        [sys.executable, "-P", "-c", program, dataset, config, version, root],  # -P: no imports from the current folder
        stdout=subprocess.PIPE,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    answer = os.fsdecode(child.stdout).strip()
    if child.returncode:
        reason = answer or f"Its process ended with the status {child.returncode}."
        raise UserError(f"tensorflow-datasets could not prepare {dataset} in {root}.\n{reason}")
    return Path(answer.splitlines()[-1])


def _download_and_prepare(dataset: str, config: str, version: str, root: str) -> str:
    import tensorflow_datasets as tfds

    # Asked about a name that it does not know, TFDS would search its community catalogues online.
    if dataset not in (known := tfds.list_builders(with_community_datasets=False)):
        raise unknown("TFDS data set", dataset, known, listing="See https://www.tensorflow.org/datasets/catalog.")
    # TFDS's default format, TFRecord, is kept: both `tfds.load` and arobust read it.
    builder = tfds.builder_cls(dataset)(data_dir=root, config=config or None, version=version or None)
    tfds_directory.image_and_label_keys(builder.info)  # Refuses other kinds of data before they are downloaded.
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return str(builder.data_dir)


def main() -> int:
    """Prepares what `sys.argv` names, and prints its folder or why that failed. TFDS prints to standard error."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer, status = _download_and_prepare(*sys.argv[1:]), 0
    except Exception as error:  # Each data set's builder raises errors of its own.
        answer, status = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}", 1
    sys.stdout.buffer.write(os.fsencode(answer))
    return status
