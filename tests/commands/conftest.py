import shutil

import jax
import pytest

from tests.commands.helpers import run_untrained


@pytest.fixture(scope="package")
def untouched_run(tmp_path_factory):
    """NearestMean, evaluated under PGD. Tests change only the copies that `finished` makes."""
    workdir = tmp_path_factory.mktemp("nearest_mean")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        assert run_untrained(workdir) == 0
    return workdir


@pytest.fixture
def finished(untouched_run, tmp_path, one_device):
    return shutil.copytree(untouched_run, tmp_path / "runs" / "finished")
