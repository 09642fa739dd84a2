"""Live PyTorch modules, against closed forms and against the same models in JAX."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import arobust
from arobust.adapters.pytorch import TorchClassifier
from arobust.cli import main
from tests.commands.helpers import BEHAVIOUR, class_means, exactly_robust, read, run_untrained
from tests.helpers import ROOT, assert_feasible, breaking_radii, example_from_the_manual, random_linear

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
nn = torch.nn
torch.set_num_threads(1)  # On tiny models, threads only wait for each other, and for the other test process.


class Linear(nn.Module):
    """`random_linear`'s model on NCHW images, with layers that must be in evaluation mode, and a `view`."""

    def __init__(self, weights):
        super().__init__()
        self.norm, self.dropout, self.head = (
            nn.BatchNorm2d(3, eps=1e-12),
            nn.Dropout(0.5),
            nn.Linear(108, 5, bias=False),
        )
        self.head.weight.data = torch.tensor(weights).reshape(6, 6, 3, 5).permute(3, 2, 0, 1).flatten(1)

    def forward(self, x):
        return self.head(self.dropout(self.norm(x.sub_(0.5))).view(len(x), -1))


@pytest.fixture(scope="module")
def case():
    model, images, labels, weights = random_linear()
    return (
        Linear(weights),
        torch.tensor(images).permute(0, 3, 1, 2).contiguous(),
        torch.tensor(labels),
        model(images),
        weights,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "norm"), [("fast", "linf"), ("fast", "l1"), ("autoattack", "l2")])
def test_it_breaks_at_the_closed_form_radii_and_is_left_unchanged(case, suite, norm):
    model, images, labels, logits, weights = case
    model.train().dropout.eval()
    before, given, radii = copy.deepcopy(model.state_dict()), images.clone(), breaking_radii(logits, weights, norm)
    eps = float(np.quantile(radii, 0.3))
    with torch.no_grad():
        found = arobust.evaluate(model, images, labels, eps={norm: eps}, suite=suite)
    assert found.robust[radii > 1.001 * eps].all() and not found.robust[radii < 0.97 * eps].any() and not found.warnings
    assert [layer.training for layer in model.modules()] == [True, True, False, True]
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items()) and torch.equal(
        given, images
    )
    assert all(parameter.grad is None for parameter in model.parameters())
    adversarial = found.adversarial[f"{suite}_{norm}"]
    assert_feasible(adversarial.numpy(), images.numpy(), norm, eps)
    assert (model.eval()(adversarial).argmax(1) == labels).tolist() == found.robust.tolist()


def test_images_come_back_in_the_form_that_was_given(case):
    model, images, labels, *_ = case
    options = {"eps": {"linf": 0.01}, "suite": "pgd"}
    expected = arobust.evaluate(model, images, labels, **options).adversarial["pgd_linf"]
    for form in (lambda x: x.numpy(), lambda x: x.permute(0, 2, 3, 1).numpy(), lambda x: x.permute(0, 2, 3, 1)):
        found = arobust.evaluate(model, form(images), labels, **options).adversarial["pgd_linf"]
        assert type(found) is type(form(expected)) and np.array_equal(found, form(expected))
    assert not torch.equal(expected, images)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            nn.Sequential(nn.Flatten(), nn.Linear(5, 5)),
            r"shape \(2, 3, 6, 6\), that is \(batch, channels.*RuntimeError",
        ),
        (Function(lambda x: (x.flatten(1), x)), "It returned a tuple"),
        (Function(lambda x: x.detach().flatten(1)), "no gradient.*\n.*straight through"),
        (lambda x: torch.relu(x), "pass the torch.nn.Module itself"),
    ],
)
def test_a_model_that_fails_is_explained(case, model, message):
    images = case[1] if isinstance(model, nn.Module) else case[1].permute(0, 2, 3, 1)
    with pytest.raises(arobust.UserError, match=message):
        arobust.evaluate(model, images, case[1].flatten(1).argmax(1), eps={"linf": 0.01}, suite="pgd")


@pytest.mark.slow
def test_a_noisy_module_needs_rand_and_breaks_at_its_radius():
    model = Function(lambda x: (x + 0.001 * torch.randn_like(x)).mean((1, 2, 3)) - 0.5)
    task, state = (torch.tensor([0.55, 0.7]).reshape(2, 1, 1, 1).expand(2, 3, 6, 6), [1, 1]), torch.get_rng_state()
    found = arobust.evaluate(model, *task, eps={"linf": 0.1}, suite="rand")
    assert (found.robust.tolist(), found.warnings) == ([False, True], []) and torch.equal(state, torch.get_rng_state())
    with pytest.raises(arobust.UserError, match="use the suite 'rand'"):
        arobust.evaluate(model, *task, eps={"linf": 0.1}, suite="pgd")


def nearest_mean():
    head = nn.Linear(192, 10)
    head.weight.data = BEHAVIOUR["sign"] * torch.tensor(class_means()).reshape(10, 8, 8, 3).permute(0, 3, 1, 2).flatten(
        1
    )
    head.bias.data = torch.tensor(-np.square(class_means()).sum(1) / 2)
    return nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Flatten(), head)


FACTORY = f"--config.model.name={__name__}:nearest_mean"


def test_the_commands_evaluate_verify_and_report_a_factorys_module(tmp_path, monkeypatch, capsys):
    assert run_untrained(tmp_path, FACTORY) == main(["verify", f"--workdir={tmp_path}"]) == 0
    assert read(tmp_path / "results.json")["accuracy"]["pgd_linf"] == pytest.approx(exactly_robust(0.1), abs=1 / 32)
    assert read(tmp_path / "run.json")["parameters"] == 1936
    assert [(layer["name"], layer["kind"]) for layer in read(tmp_path / "analysis.json")["layers"]] == [
        ("2.weight", "dense")
    ]
    stored = nearest_mean()[2].weight
    monkeypatch.setitem(BEHAVIOUR, "sign", -1.0)
    assert run_untrained(tmp_path, FACTORY) == 2
    assert torch.equal(arobust.load_model(tmp_path)[2].weight, stored)
    assert run_untrained(tmp_path / "trained", FACTORY, "--config.train.epochs=1") == 2
    assert "can be evaluated, but not trained" in capsys.readouterr().err


@pytest.mark.slow
def test_it_does_not_hang_under_the_commands_two_devices(tmp_path):
    flags = [
        "--config=quickstart",
        FACTORY,
        "--config.train.epochs=0",
        "--config.eval.examples=32",
        f"--workdir={tmp_path}",
    ]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "launch.py", *flags], cwd=ROOT, env=environment, check=True, timeout=300)
    assert read(tmp_path / "results.json")["accuracy"]["clean"] > 0.7


def test_the_manuals_example():
    example = example_from_the_manual("in_pytorch")
    assert (example.adversarial - example.images).abs().max() <= 8 / 255 + 1e-6
    assert (example.model(example.adversarial).argmax(1) == 0).tolist() == example.result.robust.tolist()


def test_what_an_image_keeps_for_the_backward_pass():
    module = nn.Sequential(nn.Flatten(), nn.Linear(48, 1000), nn.Sigmoid()).requires_grad_(False)
    assert TorchClassifier(nn.DataParallel(module), (2, 4, 4, 3))._caller.kept_per_image() == 4 * 1000


@pytest.mark.slow
def test_a_module_gets_distances_targets_and_threats_with_parameters(case):
    model, images, labels, logits, weights = case
    eps, targets = {"l2": 0.02, "rotation": 5, "stadv": 0.1}, (labels + 1) % 5
    found = arobust.evaluate(model, images, labels, eps={"l2": 0.02}, suite="distance")
    np.testing.assert_allclose((found.nearest["l2"] - images).flatten(1).norm(dim=1), found.distances["l2"], rtol=1e-4)
    np.testing.assert_allclose(found.distances["l2"], breaking_radii(logits, weights, "l2"), rtol=2e-3, atol=1e-5)
    found = arobust.evaluate(model, images, labels, eps=eps, suite="fast", targets=targets)
    for column, attacked in found.adversarial.items():
        reached = (model.eval()(attacked).argmax(1) == targets).numpy()
        assert reached.any() and (reached != found.correct[column]).all()
