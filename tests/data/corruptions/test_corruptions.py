import importlib.util

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_sample_image

import arobust
from arobust import data
from arobust.data import corruptions
from arobust.data.corruptions import NAMES, SEVERITIES, effects, severities
from arobust.evaluation.corruptions import scores
from tests.data.helpers import pgm, shades, write_folder

PHOTOGRAPH = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((336, 224)))[:, 56:280]
DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")


def split_of(images, classes=("a", "b")):
    return data.Split(images, np.arange(len(images), dtype=np.int32) % len(classes), classes)


def find(test, dataset="custom", **options):
    defaults = {"directory": "", "data_dir": "", "image_size": test.images[0].shape[0], "crop_fraction": 1, "seed": 0}
    return corruptions.find(dataset, test, **defaults | options)


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("imagecorruptions.corruptions", exc_type=ImportError)


def by_reference(reference, name, severity, seed):
    np.random.seed(seed)
    options = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
    return np.uint8(getattr(reference, name)(Image.fromarray(PHOTOGRAPH), severity, **options))


def features(image):
    """How far the image has moved, and how bright, varied and rough it has become, in levels."""
    image = image.astype(float)
    roughness = [np.abs(np.diff(image, axis=axis)).mean() for axis in (0, 1)]
    return np.abs(image - PHOTOGRAPH).mean(), image.mean(), image.std(), *roughness


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "zoom" in name else ()) for name in DETERMINISTIC]
)
def test_deterministic_corruptions_are_the_references(reference, name):
    for severity in SEVERITIES:
        ours = severities.corrupt(PHOTOGRAPH, name, severity, None).astype(float)
        # The reference truncates without a nudge, and takes the corner of a zoom that comes out a pixel too large.
        assert np.abs(ours - by_reference(reference, name, severity, 0)).mean() < (1.5 if name == "zoom_blur" else 0.5)


@pytest.mark.parametrize("severity", [pytest.param(s, marks=() if s == 2 else pytest.mark.slow) for s in SEVERITIES])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if "noise" in name else pytest.mark.slow)
        for name in NAMES
        if name not in (*DETERMINISTIC, "elastic_transform")
    ],
)
def test_random_corruptions_have_the_references_distribution(reference, name, severity):
    draws = range(4 if "noise" in name or name == "glass_blur" else 40)
    ours = np.array([features(severities.corrupt(PHOTOGRAPH, name, severity, np.random.default_rng(n))) for n in draws])
    theirs = np.array([features(by_reference(reference, name, severity, n)) for n in draws])
    errors = np.sqrt((ours.var(axis=0) + theirs.var(axis=0)) / len(draws))
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 4 * errors + 0.02 * theirs.mean(0)).all()


def test_a_zoom_is_scipys():
    pixels = np.random.default_rng(0).random((32, 32, 3))
    grown = ndimage.zoom(pixels[8:23, 8:23], (2.25, 2.25, 1), order=1)
    np.testing.assert_allclose(effects.enlarge(pixels, 2.25), grown[1:33, 1:33], atol=1e-12)


def test_the_elastic_transform_moves_pixels_as_far_as_its_parameters_say():
    """On a ramp, a pixel's value tells where it came from."""
    ramp = np.stack([*np.indices((96, 96)), np.zeros((96, 96))], axis=-1).astype(float)

    def shifts(*parameters):
        warps = [effects.elastic(ramp, np.random.default_rng(seed), *parameters) for seed in range(10)]
        return (np.array(warps) - ramp)[:, 16:81, 16:81, :2]

    assert np.abs(shifts(0, 0, 0)).max() < 1e-9
    # Uniform noise has deviation 1/sqrt(3), and a Gaussian filter divides that by 2 sigma sqrt(pi).
    assert shifts(12, 2, 0).std() == pytest.approx(12 / np.sqrt(3) / (4 * np.sqrt(np.pi)), rel=0.05)
    assert 1.5 < np.abs(shifts(0, 0, 2)[:, [-1, 0, 0], [-1, -1, 0]]).max() < 2.2


@pytest.mark.parametrize(("size", "sigma"), [(32, 0.10), (224, 0.38)])
def test_each_size_has_its_own_table(size, sigma):
    noisy = severities.corrupt(np.full((size, size, 3), 128, np.uint8), "gaussian_noise", 5, np.random.default_rng(0))
    assert np.subtract(*np.percentile(noisy, [75, 25])) / 255 / 1.349 == pytest.approx(sigma, rel=0.06)


@pytest.mark.parametrize("size", [8, 32, pytest.param(100, marks=pytest.mark.slow)])
def test_regenerated_images_depend_on_the_seed_and_not_on_the_batch(size):
    test = split_of(np.stack([PHOTOGRAPH[n : n + size, :size] for n in range(3)]))
    for name in NAMES:
        first, again, other = (data.EvaluationImages(find(test, seed=s).split(name, 5), size) for s in (0, 0, 1))
        assert np.array_equal(first[:], [again[row] for row in (2, 1, 0)][::-1])
        assert np.array_equal(first[:], other[:]) == (name in DETERMINISTIC)
        assert not np.array_equal(first[:], test.images / np.float32(255))


def test_images_are_resized_with_the_chosen_interpolation_before_they_are_corrupted():
    test = split_of(PHOTOGRAPH[None])
    resized = split_of(data.EvaluationImages(test, 32, interpolation="bicubic").as_bytes(slice(None)))
    ours = find(test, image_size=32, interpolation="bicubic").split("contrast", 1)
    np.testing.assert_array_equal(ours.images[0], find(resized).split("contrast", 1).images[0])


def test_large_images_pass_through_jpeg():
    corrupted = find(split_of(PHOTOGRAPH[None]))
    assert corrupted[:2] == ("regenerated", 224)
    plain = severities.corrupt(PHOTOGRAPH, "contrast", 1, None)
    assert np.array_equal(corrupted.split("contrast", 1).images[0], effects.through_jpeg(plain, 85))


def test_missing_frost_photographs_are_explained(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(arobust.UserError, match="pip install imagecorruptions-imaug"):
        find(split_of(PHOTOGRAPH[None]))


@pytest.fixture
def cifar_c(tmp_path):
    """Six images at each severity. A row's pixels are its number."""
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    np.save(folder / "labels.npy", np.arange(30, dtype=np.uint8) % 2)
    for name in (*NAMES, "spatter"):
        np.save(folder / f"{name}.npy", np.broadcast_to(np.arange(30, dtype=np.uint8), (3, 32, 32, 30)).T)
    return folder


SMALL = split_of(np.zeros((4, 32, 32, 3), np.uint8))


@pytest.mark.parametrize(
    ("key", "place"), [("directory", "."), ("directory", ".."), ("data_dir", ".."), ("data_dir", "../bin")]
)
def test_official_cifar_files_are_found_and_cut_by_severity(cifar_c, key, place):
    corrupted = find(SMALL, "cifar10", **{key: str((cifar_c / place).resolve())})
    assert corrupted.source == "official files"
    assert corrupted.split("fog", 3).images[:, 0, 0, 0].tolist() == [12, 13, 14, 15]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "fog.npy").unlink(), "lacks fog.npy"),
        (
            lambda folder: (folder / "snow.npy").write_bytes((folder / "snow.npy").read_bytes()[:999]),
            "snow.npy is trunc",
        ),
        (lambda folder: np.save(folder / "fog.npy", np.array([{}])), "fog.npy is trunc"),
        (lambda folder: np.save(folder / "fog.npy", np.zeros((30, 3, 32, 32), np.uint8)), "shape"),
        (lambda folder: np.save(folder / "labels.npy", np.ones(30, np.uint8)), "not those of the cifar10 test set"),
        (lambda folder: (folder.rename(folder.with_name("x")), folder.with_suffix(".tar").touch()), "still packed"),
    ],
)
def test_damaged_official_files_are_an_error_and_never_replaced(cifar_c, damage, message):
    damage(cifar_c)
    with pytest.raises(arobust.UserError, match=message):
        find(SMALL, "cifar10", data_dir=str(cifar_c.parent))


def test_official_imagenet_folders(tmp_path):
    for index, name in enumerate(NAMES):
        for severity in SEVERITIES:
            for label in "ab":
                (folder := tmp_path / ("noise" if "noise" in name else "") / name / str(severity) / label).mkdir(
                    parents=True
                )
                Image.new("L", (8, 8), 10 * index + severity).save(folder / "1.JPEG", quality=100)
    corrupted = find(SMALL.first(2), "imagenet", directory=str(tmp_path))
    assert [corrupted.split(name, 4).images[1][0, 0, 0] for name in ("shot_noise", "fog")] == [14, 94]


@pytest.mark.parametrize("folders", [("2", "10"), ("n01484850", "n01530575")])
@pytest.mark.parametrize("classes", [("2", "10"), ("10", "2"), ("n01484850", "n01530575")])
def test_official_folders_follow_the_test_splits_classes(tmp_path, folders, classes):
    """ImageNet's classes 2 and 10 have those two WordNet ids. An image's shade is its class's number."""
    files = {f"{folder}/1.pgm": pgm(shade) for folder, shade in zip(folders, (2, 10), strict=True)}
    write_folder(tmp_path / "all", files)
    for name in NAMES:
        (tmp_path / name).mkdir()
        for severity in SEVERITIES:
            (tmp_path / name / str(severity)).symlink_to(tmp_path / "all")
    found = find(split_of(SMALL.images[:2], classes), "imagenet", directory=str(tmp_path)).split("fog", 1)
    assert (found.class_names, found.labels.tolist()) == (classes, [0, 1])
    assert shades(found) == ([10, 2] if classes[0] == "10" else [2, 10])


def test_imagenets_packed_archives_are_recognised(tmp_path):
    write_folder(tmp_path / "ImageNet-C", {"noise.tar": b"", "blur.tar": b""})
    with pytest.raises(arobust.UserError, match=r"noise\.tar is still packed"):
        find(SMALL, "imagenet", data_dir=str(tmp_path))


def test_a_dangling_link_to_the_official_files_does_not_mean_regenerating(tmp_path):
    (tmp_path / "CIFAR-10-C").symlink_to(tmp_path / "unmounted")
    with pytest.raises(arobust.UserError, match="CIFAR-10-C is a link"):
        find(SMALL, "cifar10", data_dir=str(tmp_path))


def test_the_plain_mean_and_the_normalised_one():
    half = {name: np.tile([True, False], (5, 1)) for name in NAMES} | {"spatter": np.zeros((5, 2), bool)}
    found = scores(half, on_imagenet=True)
    assert (found["mean_error"], round(found["normalized_mce"], 4)) == (0.5, 0.6467)
    assert "normalized_mce" not in scores(half, on_imagenet=False)
