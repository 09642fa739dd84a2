"""`verify` must notice any edit of what a report shows, or name it as unchecked."""

import numpy as np
import pytest

from arobust.cli import main
from arobust.evaluation.results import Evaluation
from arobust.evaluation.stored import second_attack
from arobust.evaluation.suites import pgd
from arobust.runs.directory import RunDirectory
from arobust.runtime import files
from tests.commands.helpers import digits, edit, exactly_robust, read, run_untrained
from tests.helpers import results_and_folder, verdicts


def change_first_image(change):
    def tamper(folder):
        images = np.load(folder / "adversarial/pgd_linf.npy")
        example = np.load(folder / "adversarial/pgd_linf_examples.npy")[0]
        images[0] = change(images[0], digits("test")[0][example].astype(np.float32) / 255)
        np.save(folder / "adversarial/pgd_linf.npy", images)

    return tamper


def change_results(**fields):
    return lambda folder: edit(folder / "results.json", **fields)


def change_field(name, **entries):
    return lambda folder: edit(folder / "results.json", **{name: read(folder / "results.json")[name] | entries})


def empty_the_images(folder):
    for path in folder.glob("adversarial/*.npy"):
        np.save(path, np.load(path)[:0])
    entry = {"images": 0, "sha256": files.sha256(folder / "adversarial/pgd_linf.npy"), "omitted": 0}
    edit(folder / "results.json", stored={"pgd_linf": entry})


def call_everything_robust(folder):
    """A forgery in which all the files agree with each other."""
    empty_the_images(folder)
    verdicts = files.read_arrays(folder / "verdicts.npz")
    files.write_arrays(folder / "verdicts.npz", verdicts | {"pgd_linf": verdicts["clean"]})
    files.write_arrays(folder / "samples.npz", {})
    forged = Evaluation(dict.fromkeys(("clean", "pgd_linf"), verdicts["clean"]), None, [], 0, 0)
    edit(folder / "results.json", accuracy=forged.accuracy, intervals=forged.intervals, by_class=None, worst_class=None)


def change_sample(field):
    def tamper(folder):
        samples = files.read_arrays(folder / "samples.npz")
        files.write_arrays(folder / "samples.npz", samples | {f"pgd_linf.{field}": 1 - samples[f"pgd_linf.{field}"]})

    return tamper


def change_gini(folder):
    summary = read(folder.parents[1] / "analysis.json")["summary"]
    edit(folder.parents[1] / "analysis.json", summary=summary | {"all": summary["all"] | {"gini": 0.99}})


EDITS = {
    "is not misclassified": change_first_image(lambda found, original: original),
    "is outside the radius": change_first_image(lambda found, original: 1 - original),
    "have changed": change_first_image(lambda found, original: found + 1e-5 * (original - found)),
    "missing or damaged": lambda folder: (folder / "adversarial/pgd_linf.npy").unlink(),
    "missing from the results": change_results(stored={}),
    "not those of its broken examples": empty_the_images,
    "images that the results count as robust": call_everything_robust,
    "accuracies are not those": change_field("accuracy", pgd_linf=1.0),
    "intervals are not those": change_field("intervals", pgd_linf=[0.9, 1.0]),
    "eps are not those": change_results(eps={"linf": 0.3}),
    "suite are not those": change_results(suite="autoattack"),
    "columns are not those": change_field(
        "columns", pgd_linf={"attack": "pgd", "norm": "linf", "title": "Fast", "strength": "standard"}
    ),
    "model is 'resnet50'": change_results(model="resnet50"),
    "test_examples is 32": change_results(test_examples=32),
    "step is 5": change_results(step=5),
    "weights of its step have changed": change_results(weights_sha256="0"),
    "signature.npz is missing or damaged": lambda folder: (folder / "signature.npz").write_text("x"),
    "pictures that reports show": change_sample("original"),
    "answers that reports show": change_sample("answer"),
    "does not come out again from the weights": change_gini,
    "parameters, not 5": lambda folder: edit(folder.parents[1] / "run.json", parameters=5),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_is_noticed(finished, message, capsys):
    folder = results_and_folder(finished)[1]
    EDITS[message](folder)
    (finished / "results.json").write_bytes((folder / "results.json").read_bytes())
    assert main(["verify", f"--workdir={finished}"]) == 2
    assert message in capsys.readouterr().err


def test_an_edit_of_the_top_results_alone_is_noticed(finished, capsys):
    edit(finished / "results.json", eps={"linf": 0.3})
    assert main(["verify", f"--workdir={finished}"]) == 2
    assert "top results.json" in capsys.readouterr().err


def test_an_untouched_run_passes_and_what_is_unchecked_is_named(finished, capsys):
    results = RunDirectory(finished).evaluations.read_main()
    broken = round(32 * (results.accuracy["clean"] - results.accuracy["pgd_linf"]))
    assert main(["verify", f"--workdir={finished}"]) == 0
    output = capsys.readouterr().out
    assert broken > 3 and f"{broken} of {broken} adversarial images" in output
    assert (
        f"PGD-20, Linf at 0.1: at most {results.accuracy['pgd_linf']:.1%}" in output
        and "No error could be missed" in output
    )
    assert "analysis.json: verified" in output and "Not checked: the warnings" in output


def forge(run, column, example, *, robust):
    """Turns one verdict, and makes all the files agree with it. No adversarial image is stored in this run."""
    results, folder = results_and_folder(run)
    verdicts = files.read_arrays(folder / "verdicts.npz")
    verdicts[column][example] = robust
    files.write_arrays(folder / "verdicts.npz", verdicts)
    forged = Evaluation({name: verdicts[name] for name in ("clean", column)}, None, [], 0, 0)
    stored = {column: results["stored"][column] | {"omitted": int((verdicts["clean"] & ~verdicts[column]).sum())}}
    for path in (folder / "results.json", run / "results.json"):
        edit(path, accuracy=forged.accuracy, intervals=forged.intervals, stored=stored, by_class=None, worst_class=None)


@pytest.mark.parametrize(("robust", "message"), [(True, "breaks 1 of"), (False, "does not find 1 of")])
def test_a_single_forged_verdict_among_unstored_images_is_found(
    tmp_path, one_device, capsys, monkeypatch, robust, message
):
    assert run_untrained(tmp_path, "--config.eval.store_megabytes=0") == 0
    monkeypatch.setattr(second_attack, "_ROBUST_SAMPLE", 4)
    monkeypatch.setattr(second_attack, "_UNSTORED_SAMPLE", 2)
    assert main(["verify", f"--workdir={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert "2 of 2 others were found again; 4 of" in output and "too high by up to" in output and "too low" in output
    found = verdicts(tmp_path)
    forge(tmp_path, "pgd_linf", np.flatnonzero(found["clean"] & (found["pgd_linf"] != robust))[-1], robust=robust)
    assert main(["verify", "--all", f"--workdir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("claimed", "tried", "most"), [(10, 10, 0), (10, 1, 9), (10**6, 100, 29_511)])
def test_the_error_that_a_clean_sample_may_miss(claimed, tried, most):
    # From a very large set it is the share 1 - 0.05 ** (1 / tried).
    assert second_attack.Sample(claimed, tried, 0).most_wrong == pytest.approx(most, rel=1e-3)


def test_a_figure_that_another_evaluation_refutes_is_not_called_verified(tmp_path, one_device, capsys, monkeypatch):
    monkeypatch.setattr(pgd, "DENSE_STEP", 0.0)  # It stays at its random start.
    assert run_untrained(tmp_path) == 0
    assert main(["eval", f"--workdir={tmp_path}", "--config.eval.suite=fast", "--config.eval.examples=24"]) == 0
    capsys.readouterr()
    assert main(["verify", f"--workdir={tmp_path}"]) == 0
    [strong, weak] = (line for line in capsys.readouterr().out.splitlines() if line.startswith(("fast-", "pgd-")))
    assert "verified, on 24 of the 500" in strong and "verified" not in weak
    assert f"in Linf it leaves {round(24 * exactly_robust(0.1, 24))} of the same 24 images" in weak


def test_a_verdict_that_other_hardware_could_explain_is_still_not_called_verified(tmp_path, one_device, capsys):
    assert run_untrained(tmp_path, "--config.eval.store_megabytes=0") == 0
    found = verdicts(tmp_path)
    forge(tmp_path, "pgd_linf", np.flatnonzero(found["clean"] & ~found["pgd_linf"])[-1], robust=True)
    for path in (results_and_folder(tmp_path)[1] / "results.json", tmp_path / "results.json"):
        edit(path, devices="1 x H100")
    capsys.readouterr()
    assert main(["verify", f"--workdir={tmp_path}"]) == 0
    line = capsys.readouterr().out.splitlines()[0]
    assert "verified" not in line and "pgd_linf breaks 1 of" in line
