"""The figure that leads is the strongest that is known, and any other says what it is."""

import csv
import shutil

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import arobust
from arobust.cli import main
from arobust.commands import train
from arobust.config import config_files, recipes
from arobust.evaluation import suites
from arobust.evaluation.suite_runner import threat_models
from arobust.evaluation.suites import pgd
from arobust.runs import columns
from tests.commands.helpers import NearestMean, digits, exactly_robust, read, run_untrained, write_digits
from tests.helpers import results_and_folder

pytestmark = pytest.mark.usefixtures("one_device")


def lines_of_report(folder):
    return list(csv.DictReader(arobust.write_report(folder).with_suffix(".csv").open()))


def test_every_shipped_config_ends_with_a_strong_attack_in_each_of_its_norms():
    for name in arobust.list_configs():
        options = config_files.load_settings(name).eval
        made = suites.find(options.suite).columns_for(threat_models(options.radii), 10)
        assert made and not columns.weak_norms({column.name: column.info for column in made}), name


@pytest.mark.parametrize("method", recipes.SEVERAL_NORMS)
def test_a_method_for_several_norms_is_evaluated_at_its_training_radii(method):
    def radii(config, **flags):
        return train.resolve(config, None, {key.replace("__", "."): value for key, value in flags.items()})[
            0
        ].eval.radii

    usual = {"linf": 8 / 255, "l2": 0.5, "l1": 12}
    assert arobust.get_config(f"cifar10_resnet:{method}").eval.eps.to_dict().items() >= usual.items()
    assert radii("cifar10_resnet", train__method=method) == usual
    assert radii(f"imagenette_vit:{method}", train__options__l1="100") == {"linf": 4 / 255, "l2": 2, "l1": 100}
    assert radii(f"cifar10_resnet:{method}", eval__eps__l2="1.5") == usual | {"l2": 1.5}
    config = arobust.recipe("cifar10")
    config.train.method, config.eval.eps.l1 = method, 40.0  # The recipe's own value, but chosen.
    assert recipes.at_training_radii(recipes.read(config)).eval.radii == usual | {"l1": 40}


def test_a_stronger_evaluation_takes_the_lead_and_keeps_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pgd, "DENSE_STEP", 0.0)  # It stays at its random start.
    run = tmp_path / "run"
    assert run_untrained(run) == 0
    weak, output = read(run / "results.json")["accuracy"]["worst_case"], capsys.readouterr().out
    assert output.count(f"at most {weak:.1%}") == 2 and "32 of the 500 test images" in output
    assert main(["eval", f"--workdir={run}", "--config.eval.suite=fast"]) == run_untrained(run) == 0
    assert read(run / "results.json")["accuracy"]["worst_case"] == exactly_robust(0.1) < weak
    assert f"The suite fast leaves only {exactly_robust(0.1):.1%} of the same images in Linf" in capsys.readouterr().out
    page = (run / "report.html").read_text()
    assert page.index("the fast suite") < page.index("the pgd suite")

    other = shutil.copytree(run, tmp_path / "other")
    shutil.rmtree(results_and_folder(other)[1])
    worst = [line for line in lines_of_report(tmp_path) if line["column"] == "worst_case"]
    assert [(line["table"], line["suite"], line["at_most"]) for line in worst] == [
        ("1", "fast", "False"),
        *[("2", "pgd", "True")] * 2,
    ]


def test_without_an_attack_there_is_no_worst_case_and_no_rank(tmp_path):
    assert run_untrained(tmp_path / "a", "--config.eval.norms=") == 0
    assert list(read(tmp_path / "a/results.json")["accuracy"]) == ["clean"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert [(line["column"], line["best_rank"]) for line in lines_of_report(tmp_path)] == [("clean", "")] * 2
    assert len((tmp_path / "report-tests.csv").read_text().splitlines()) == 1
    assert main(["verify", f"--workdir={tmp_path / 'a'}"]) == main(["report", str(tmp_path)]) == 0


def shrinking(image_size):
    """NearestMean for any multiple of 8 px. It undoes Pillow's enlargement exactly, by least squares."""

    class Network(nnx.Module):
        def __init__(self):
            self.inner = NearestMean()

        def __call__(self, images):
            back = np.linalg.pinv(Image.fromarray(np.eye(8, dtype="f")).resize((image_size, 8), Image.BILINEAR))
            return self.inner(
                (images.transpose(0, 3, 1, 2) @ back).transpose(0, 1, 3, 2).dot(back).transpose(0, 3, 2, 1)
            )

    return Network()


def test_small_images_are_attacked_at_their_own_size(tmp_path):
    flags = "--config.eval.norms=l2", "--config.eval.eps.l2=1"
    enlarged = f"--config.model.name={__name__}:shrinking", "--config.data.image_size=16"
    assert run_untrained(tmp_path / "8", *flags) == run_untrained(tmp_path / "16", *flags, *enlarged) == 0
    (own, _), (large, folder) = results_and_folder(tmp_path / "8"), results_and_folder(tmp_path / "16")
    assert large["accuracy"] == own["accuracy"] and own["accuracy"]["pgd_l2"] < own["accuracy"]["clean"] - 0.2
    assert np.load(folder / "adversarial/pgd_l2.npy").shape[1:] == (8, 8, 3) and not large["data_notes"]
    assert main(["verify", f"--workdir={tmp_path / '16'}"]) == 0


def test_a_report_shows_no_path_and_no_picture_of_a_users_data_unless_asked(tmp_path):
    run = tmp_path / "runs" / "a"
    assert (
        run_untrained(run, *write_digits(tmp_path / "my scans.npz"), f"--config.eval.corruptions_dir={tmp_path}") == 0
    )
    (shutil.copytree(run, run.with_name("damaged")) / "analysis.json").write_text("")
    assert main(["report", str(run.parent)]) == 0
    for path in (run / "report.html", *run.parent.glob("report*")):
        assert str(tmp_path.parent) not in path.read_text() and "image/png" not in path.read_text(), path
    assert "my scans.npz" in (run / "report.html").read_text()
    assert main(["report", "--pictures", str(run.parent)]) == 0
    assert "image/png" in (run.parent / "report.html").read_text()


def test_test_images_among_the_extra_ones_are_refused(tmp_path, capsys):
    np.savez(tmp_path / "extra.npz", image=digits("test")[0], label=digits("test")[1])
    flags = f"--config.data.extra={tmp_path / 'extra.npz'}", "--config.data.extra_fraction=0.5"
    assert main(["train", "--config=quickstart", *flags, f"--workdir={tmp_path / 'run'}"]) == 2
    assert "500 of the 500 test images that were compared are among the extra" in capsys.readouterr().err
