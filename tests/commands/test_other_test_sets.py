"""`eval` on another test set than the run's own."""

import numpy as np
import pytest

from arobust import data
from arobust.cli import main
from arobust.errors import UserError
from tests.commands.helpers import digits, exactly_robust, read


def save_pair(folder, version="v6", count=24):
    images, labels = digits("test")
    np.save(folder / f"cifar10.1_{version}_data.npy", images[:count])
    np.save(folder / f"cifar10.1_{version}_labels.npy", labels[:count])
    return folder / f"cifar10.1_{version}_data.npy"


@pytest.mark.parametrize(
    ("theirs", "ours", "labels"),
    [
        (("Maple tree", "cat"), ("cat", "dog", "maple_tree"), [2, 0]),
        (("0", "2"), ("cat", "dog", "ant"), [0, 2]),
        (("dog", "cat"), ("0", "1", "2"), [0, 1]),
        (("02", "10"), ("10", "2"), [1, 0]),
    ],
)
def test_classes_are_matched_by_name_where_both_have_names_and_else_by_number(theirs, ours, labels):
    test = data.Split(np.uint8([0, 0, 1, 1]).reshape(4, 1, 1, 1), np.int32([0, 0, 1, 1]), theirs)
    matched = data.match_classes(test, ours).first(2)
    assert dict(zip(matched.images.ravel(), matched.labels, strict=True)) == dict(enumerate(labels))
    assert matched.class_names == ours


@pytest.mark.parametrize("theirs", [("cat", "fox"), ("1", "2")])
def test_a_class_that_the_network_lacks_is_refused(theirs):
    with pytest.raises(UserError, match=f"{theirs[1]}.*which the network does not have"):
        data.match_classes(data.Split(np.zeros((2, 1, 1, 3), np.uint8), np.int32([0, 1]), theirs), ("cat", "dog"))


def test_a_pair_of_files_is_found_by_its_folder_or_either_file_and_never_guessed(tmp_path):
    file = save_pair(tmp_path)
    for place in (tmp_path, file, tmp_path / "cifar10.1_v6_labels.npy"):
        np.testing.assert_array_equal(data.load_split("custom", str(place), "test").images, digits("test")[0][:24])
    save_pair(tmp_path, "v4", 20)
    assert len(data.load_split("custom", str(file), "test")) == 24
    with pytest.raises(UserError, match="several sets of images"):
        data.load_split("custom", str(tmp_path), "test")
    for damage in (lambda: file.write_bytes(file.read_bytes()[:500]), lambda: np.save(file, np.array([{}]))):
        damage()
        with pytest.raises(UserError, match="not a whole array of numbers"):
            data.load_split("custom", str(file), "test")


def test_the_runs_own_test_set_cannot_be_changed_under_its_name(finished, capsys):
    assert main(["eval", f"--workdir={finished}", "--config.data.test_list=some.txt"]) == 2
    assert "data.test_list is fixed" in capsys.readouterr().err


@pytest.mark.slow
def test_it_stands_beside_the_runs_own_and_is_verified(finished, tmp_path, capsys):
    own, other = (
        read(finished / "results.json"),
        ["--config.data.name=custom", f"--config.data.dir={save_pair(tmp_path)}"],
    )
    assert main(["eval", f"--workdir={finished}", *other, "--config.eval.suite=fast"]) == 0
    assert main(["eval", f"--workdir={finished}"]) == 0
    [found] = [each for each in map(read, finished.glob("evaluations/*/results.json")) if each != own]
    assert (found["examples"], found["accuracy"]["worst_case"]) == (24, exactly_robust(0.1, 24))
    assert read(finished / "results.json") == own
    page = (finished / "report.html").read_text()
    assert 0 < page.index("on digits, 32 of") < page.index("on custom (cifar10.1_v6_data.npy), 24 test")
    capsys.readouterr()
    assert main(["verify", f"--workdir={finished}"]) == 0
    assert capsys.readouterr().out.count(": verified, on") == 2
