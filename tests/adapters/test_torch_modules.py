"""Modules, settings and data as people have them. Each must give the plain float32 module's verdicts."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import arobust
from arobust.adapters import torch_data
from tests.helpers import ROOT

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
nn, data = torch.nn, torch.utils.data
IMAGES = torch.randint(64, 192, (9, 3, 4, 4), generator=torch.Generator().manual_seed(0)) / 255
OPTIONS = {"eps": {"linf": 0.02}, "suite": "pgd"}


def plain():
    """Its weights are exact in half precision."""
    head = nn.Linear(48, 5)
    head.weight.data = torch.randint(-8, 9, (5, 48), generator=torch.Generator().manual_seed(1)) / 4
    head.bias.data = -head.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), head).eval()


LABELS = plain()(IMAGES).argmax(1)


class Around(nn.Module):
    def __init__(self, call, inner=None):
        super().__init__()
        self.call, self.inner = call, inner or plain()

    def forward(self, x):
        return self.call(self.inner, x)


def assert_as_plain(found):
    expected = arobust.evaluate(plain(), IMAGES, LABELS, **OPTIONS)
    assert 0 < expected.robust.mean() < 1 and not found.warnings
    assert found.robust.tolist() == expected.robust.tolist()
    assert torch.equal(found.adversarial["pgd_linf"], expected.adversarial["pgd_linf"])


def zero_shot():
    with torch.inference_mode():
        weight, bias = (each * 1 for each in plain().parameters())
    return Around(lambda _, x: x.flatten(1) @ weight.T + bias, nn.Identity())


def exported(**options):
    return torch.export.export(plain(), (IMAGES[:4],), **options).module()


MODULES = {
    "squeezed": lambda: Around(lambda inner, x: inner(x).squeeze()),
    "squeezed inside": lambda: Around(lambda inner, x: inner[1](x.flatten(1).squeeze())[:, :]),
    "a map of one pixel": lambda: Around(lambda inner, x: inner(x)[..., None, None]),
    "a dictionary": lambda: Around(lambda inner, x: {"features": x, "logits": inner(x)}),
    "a class ruled out": lambda: Around(lambda inner, x: nn.functional.pad(inner(x), (0, 1), value=-torch.inf)),
    "inference tensors": zero_shot,
    "made in inference mode": torch.inference_mode()(plain),
    "bfloat16": lambda: plain().bfloat16(),
    "half, with its own cast": lambda: Around(lambda inner, x: inner(x.half())).half(),
    "its own autocast": lambda: Around(torch.autocast("cpu")(lambda inner, x: inner(x).float())),
    "DataParallel": lambda: nn.DataParallel(plain().bfloat16()),
    "scripted, in bfloat16": lambda: torch.jit.script(plain().bfloat16()),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(plain())),
    "exported": lambda: nn.Sequential(exported(dynamic_shapes=({0: torch.export.Dim("batch")},)), nn.Dropout()),
    "exported for one size": exported,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * kind.startswith("exported")) for kind in MODULES]
)
def test_whatever_runs_in_pytorch_is_evaluated_and_left_as_it_was(kind):
    def looks():
        return [each.dtype for each in model.parameters()], [
            getattr(each, "training", None) for each in model.modules()
        ]

    model = MODULES[kind]()
    before = looks()
    assert_as_plain(arobust.evaluate(model, IMAGES, LABELS, **OPTIONS))
    assert looks() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda inner, x: inner(x.double()), "mixed types"),
        (lambda inner, x: inner(x) + {}["offset"], "KeyError.*\n.*module's own code"),
        (lambda inner, x: inner(x.reshape(16, 48)), "only one batch size"),
        (
            lambda inner, x: inner(torch.tensor(x.numpy())),
            r"no gradient \(Can't call numpy\(\) on Tensor that requires grad\)",
        ),
        (lambda inner, x: inner(x).sigmoid().mul_(50), "(?s)inplace.*out of place"),
    ],
)
def test_a_failure_is_given_its_true_cause(call, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.evaluate(Around(call), IMAGES, LABELS, **OPTIONS)


@pytest.mark.parametrize("size", [1, 16])
def test_a_model_for_one_batch_size_gets_it(size, tmp_path):
    model = Around(lambda inner, x: inner(x.reshape(size, 48)))
    assert_as_plain(arobust.evaluate(model, IMAGES, LABELS, batch_size=size, workdir=tmp_path, **OPTIONS))


def test_gradients_flow_under_the_callers_no_grad():
    with torch.no_grad():
        found = arobust.evaluate(plain(), IMAGES, LABELS, **OPTIONS)
    assert_as_plain(found)


def test_the_batch_halves_until_it_fits(caplog):
    def within(most):
        def call(inner, x):
            if len(x) > most and (x.requires_grad or most):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return inner(x)

        return Around(call)

    assert_as_plain(arobust.evaluate(within(3), IMAGES, LABELS, **OPTIONS))
    assert "2 images at a time" in caplog.text
    with pytest.raises(arobust.UserError, match="on a single image"):
        arobust.evaluate(within(0), IMAGES, LABELS, **OPTIONS)


VERDICTS = """
import sys, torch, arobust
from torch.backends import cuda, cudnn, mkldnn

def settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return None
    older = torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32, lambda: torch.is_autocast_enabled("cpu")
    return [each.fp32_precision for each in (cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv)] + [*map(read, older)]

class Model(torch.nn.Module):
    def forward(self, x):
        if len(x) == 5 and not x.requires_grad:
            seen.append(settings())
        return 9 * x.flatten(1) - 4

for change in sys.argv[1:]:
    exec(change)
    with torch.autocast("cpu"), torch.inference_mode():
        seen, before = [], settings()
        arobust.evaluate(Model(), torch.rand(5, 3, 1, 1), [0, 1, 2, 0, 1], eps={})
        assert settings() == before, (change, before, settings())
    assert seen and all(each == ["ieee"] * 4 + ["highest", False, False] for each in seen), (change, seen)
"""


@pytest.mark.slow
def test_verdicts_are_in_float32_whatever_is_set():
    """In a process of its own, since PyTorch's switches cannot all be set back."""
    changes = "pass", "cuda.matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')"
    changes += "cudnn.fp32_precision = 'tf32'", "torch.backends.fp32_precision = 'tf32'"
    subprocess.run([sys.executable, "-c", VERDICTS, *changes], cwd=ROOT, check=True)


def test_an_older_pytorch_has_only_the_older_switches(monkeypatch):
    from arobust.adapters import torch_precision

    monkeypatch.setattr(torch.backends, "cudnn", cudnn := type("Older", (), {"allow_tf32": True}))
    with torch_precision.without_tf32():
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32


def test_jaxs_default_device_gets_no_arrays():
    elsewhere, counts = jax.devices()[-1], []

    def call(inner, x):
        counts.append(sum(elsewhere in each.devices() for each in jax.live_arrays()))
        return inner(x)

    with jax.default_device(elsewhere):
        call(plain(), IMAGES)
        arobust.evaluate(Around(call), IMAGES, LABELS, **OPTIONS)
    assert max(counts) == counts[0]


STARTS = """
import os, sys, torch, arobust
from jax._src import xla_bridge
from arobust.cli import main
start, KEY = xla_bridge._init_backend, "XLA_PYTHON_CLIENT_PREALLOCATE"
xla_bridge._init_backend = lambda name: print("reserves:", os.environ.get(KEY)) or start(name)
if sys.argv[1:]:
    assert main(sys.argv[1:]) == 0
else:
    arobust.evaluate(torch.nn.Flatten(), torch.rand(2, 3, 1, 1), [0, 1], eps={})
assert KEY not in os.environ
"""


@pytest.mark.slow
def test_jax_starts_without_reserving_memory(tmp_path):
    run = ["--config.eval.norms=", "--config.eval.examples=8", f"--workdir={tmp_path}"]
    factory = "--config.model.name=tests.adapters.test_pytorch:nearest_mean"
    environment = {key: value for key, value in os.environ.items() if "PREALLOCATE" not in key}
    for words in ([], ["--config=quickstart", factory, "--config.train.epochs=0", *run], ["verify", run[-1]]):
        done = subprocess.run([sys.executable, "-c", STARTS, *words], cwd=ROOT, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        assert b"reserves: false" in done.stdout and b"reserves: None" not in done.stdout


PAIRS = data.TensorDataset(IMAGES, LABELS)


@pytest.mark.parametrize(
    "given", [PAIRS, data.DataLoader(PAIRS, 4), data.DataLoader(PAIRS, 4, shuffle=True), data.DataLoader(PAIRS, None)]
)
def test_a_dataset_or_loader_gives_the_tensors_results(given):
    assert_as_plain(arobust.evaluate(plain(), given, **OPTIONS))


def test_images_are_kept_as_bytes_where_that_loses_nothing():
    levels = torch.arange(256, dtype=torch.uint8).reshape(1, 16, 16)
    images = torch.stack([levels / 255, levels.float().mul(1 / 255), (levels / 255).sqrt()])
    kept = torch_data.read(data.TensorDataset(images, torch.arange(3)), None)[0]
    np.testing.assert_array_equal(kept[:], images.permute(0, 2, 3, 1))
    assert kept._file.seek(0, os.SEEK_END) == 256 * (1 + 1 + 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES,), "labels too"),
        ((PAIRS, LABELS + 1), "Dataset has labels of its own"),
        ((data.DataLoader(IMAGES, 3),), "DataLoader must give pairs"),
        ((data.ConcatDataset([[("a picture", 0)]]),), "(?s)gives a str.*ToTensor"),
        ((data.ConcatDataset([PAIRS, [(IMAGES[0, :, :2], 0)]]),), "Resize"),
        ((data.TensorDataset(IMAGES - 0.5, LABELS),), "normalise inside the model"),
    ],
)
def test_data_that_will_not_do_is_explained(arguments, message):
    with pytest.raises(arobust.UserError, match=message):
        arobust.evaluate(plain(), *arguments, **OPTIONS)


def test_rounding_noise_outside_the_box_is_clipped():
    images = IMAGES.clone()
    images[:, 0, 0, 0], images[:, 1, 0, 0] = 1 + 4e-7, -3e-8
    found = arobust.evaluate(plain(), images, LABELS, **OPTIONS).adversarial["pgd_linf"]
    assert (found.min(), found.max()) == (0, 1)
