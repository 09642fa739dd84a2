"""Settings and fixtures for the whole suite. It runs offline, on four virtual CPU devices.

With `--platform=cuda` or `tpu`, it runs on that accelerator instead.
"""

import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests import rotation

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The search for doctests imports every module, and this one needs PyTorch, which is optional.
collect_ignore = ["weights/torch_networks.py"]


def pytest_addoption(parser):
    parser.addoption("--platform", default="cpu", help="JAX's name for where the tests compute: cpu, cuda or tpu")


def pytest_report_header():
    return f"cases in rotation are picked by the commit {rotation.commit().strip() or '(none)'}"


def pytest_configure(config):
    platform = config.getoption("--platform")
    jax.config.update("jax_platforms", ",".join(dict.fromkeys([platform, "cpu"])))
    jax.config.update("jax_num_cpu_devices", 4)
    # Most tests spend far longer compiling a program than running it. On an accelerator, its compiler is under test.
    _optimise_programs(platform != "cpu")
    if platform != "cpu":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the device.
    if platform == "cuda":  # Many tests compare two runs bit for bit.
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"


@pytest.fixture(autouse=True)
def _on_platform(request):
    """On an accelerator, known answers need full precision, and some tests are about the CPU alone."""
    if request.config.getoption("--platform") == "cpu":
        yield
    elif request.node.get_closest_marker("on_cpu"):
        pytest.skip("needs the four CPU devices")
    else:
        with jax.default_matmul_precision("float32"):
            yield


@pytest.fixture(scope="session")
def shared_data():
    """The maintainers' reference data, which sits beside the checkout."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def real_data(shared_data, tmp_path_factory):
    """A folder with real CIFAR-10, and samples of CIFAR-100 and Imagenette, in their official layouts."""
    folder = tmp_path_factory.mktemp("real_data")
    subprocess.run([sys.executable, shared_data / "unpack", folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Many tests compile the same few programs."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))  # for the commands that tests start
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data_home"))  # the record of trusted code
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def _log_to_pytest():
    """The command line takes over the package's logger. This hands it back."""
    yield
    logger = logging.getLogger("arobust")
    logger.handlers, logger.propagate = [], True


def _optimise_programs(is_on):
    jax.config.update("jax_disable_most_optimizations", not is_on)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_on)  # for the commands that tests start


@pytest.fixture
def optimised():
    """Compiles as the product does: for long computations, and for tests of the compiled code itself."""
    was_on = not jax.config.read("jax_disable_most_optimizations")
    _optimise_programs(True)
    yield
    _optimise_programs(was_on)


@pytest.fixture
def room_to_compile():
    """For large networks. Each compiled kernel holds memory maps, and XLA crashes once Linux allows no more."""
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def one_device(monkeypatch):
    """For long loops and large networks, where four devices on two cores are slow."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
