import numpy as np
import pytest
from PIL import Image

from arobust.data import AUGMENTATIONS, EvaluationImages, Split, load_split
from arobust.data.transforms.augmentation import JITTERS, steps_for
from arobust.data.transforms.autoaugment import CIFAR10_POLICY, IMAGENET_POLICY, OPERATIONS, autoaugment
from arobust.data.transforms.resize_and_crop import random_box

# Low in contrast, so that autocontrast has something to do, and not square, so that axes cannot be swapped.
IMAGE = np.random.default_rng(0).integers(20, 230, size=(32, 40, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("torchvision.transforms.autoaugment")


@pytest.fixture(scope="module")
def transforms():
    return pytest.importorskip("torchvision.transforms")


def squash(name):
    return name.replace("_", "").lower()


def outcomes(augment, draws):
    rng = np.random.default_rng(0)
    return [augment(IMAGE, rng).tobytes() for _ in range(draws)]


@pytest.mark.parametrize(("name", "ours"), [("CIFAR10", CIFAR10_POLICY), ("IMAGENET", IMAGENET_POLICY)])
def test_policy_is_torchvisions(reference, name, ours):
    def normalise(policy):
        return [[(squash(name), *rest) for name, *rest in pair] for pair in policy]

    theirs = reference.AutoAugment(reference.AutoAugmentPolicy[name]).policies
    assert normalise(ours) == normalise(theirs)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_is_torchvisions_at_every_level(reference, operation):
    space = reference.AutoAugment()._augmentation_space(10, IMAGE.shape[:2])
    name = next(name for name in space if squash(name) == squash(operation))
    magnitudes, signed = space[name]
    picture = Image.fromarray(IMAGE)
    for level, magnitude in enumerate(magnitudes.reshape(-1).tolist()):
        for sign in (1, -1):
            value = magnitude * (sign if signed else 1)
            theirs = reference._apply_op(picture, name, value, reference.InterpolationMode.NEAREST, None)
            ours = OPERATIONS[operation](picture, sign * level / 9)
            # Their magnitudes are float32, which can tip a blend over to the next integer.
            tolerance = operation in ("brightness", "color", "contrast", "sharpness")
            np.testing.assert_allclose(np.int16(ours), np.int16(theirs), atol=tolerance, err_msg=f"{value}")


def test_autoaugment_follows_probabilities_and_draws_directions():
    policy = (
        (("invert", 0.0, None), ("translate_x", 1.0, 9)),
        (("invert", 0.5, None), ("rotate", 0.0, 9)),
    )
    right, left = np.zeros_like(IMAGE), np.zeros_like(IMAGE)
    right[:, 18:], left[:, :-18] = IMAGE[:, :-18], IMAGE[:, 18:]
    seen = outcomes(lambda image, rng: autoaugment(policy, image, rng), 800)
    counts = [seen.count(image.tobytes()) for image in (right, left, 255 - IMAGE, IMAGE)]
    assert sum(counts) == 800
    assert counts == pytest.approx([200] * 4, abs=50)


@pytest.mark.parametrize(("name", "mode"), [("pad_crop", "constant"), ("reflect_pad_crop", "reflect")])
def test_pad_crop_gives_exactly_the_81_shifts(name, mode):
    padded = np.pad(IMAGE, ((4, 4), (4, 4), (0, 0)), mode)
    shifts = {padded[top : top + 32, left : left + 40].tobytes() for top in range(9) for left in range(9)}
    assert set(outcomes(AUGMENTATIONS[name], 1000)) == shifts


def test_shift_gives_exactly_the_25_shifts_with_the_edge_repeated():
    padded = np.pad(IMAGE, ((2, 2), (2, 2), (0, 0)), mode="edge")
    shifts = {padded[top : top + 32, left : left + 40].tobytes() for top in range(5) for left in range(5)}
    assert set(outcomes(AUGMENTATIONS["shift"], 400)) == shifts


def test_flip_mirrors_half_of_the_images():
    seen = outcomes(AUGMENTATIONS["flip"], 400)
    assert set(seen) == {IMAGE.tobytes(), np.fliplr(IMAGE).tobytes()}
    assert seen.count(IMAGE.tobytes()) == pytest.approx(200, abs=40)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_shape_and_type_are_kept_and_the_input_is_left_alone(name):
    image, rng = IMAGE.copy(), np.random.default_rng(0)
    for _ in range(200):
        result = AUGMENTATIONS[name](image, rng)
        assert (result.shape, result.dtype) == (IMAGE.shape, np.uint8)
    np.testing.assert_array_equal(image, IMAGE)


@pytest.mark.parametrize("name", JITTERS)
def test_jitter_is_torchvisions(transforms, name):
    adjust, limit = JITTERS[name]
    neutral, picture = int(name != "hue"), Image.fromarray(IMAGE)
    assert getattr(transforms.ColorJitter(0.2, 0.2, 0.2, 0.1), name) == (neutral - limit, neutral + limit)
    for change in np.linspace(-limit, limit, 7).tolist():
        theirs = getattr(transforms.functional, f"adjust_{name}")(picture, neutral + change)
        np.testing.assert_array_equal(adjust(picture, change), theirs)


def test_jitter_spans_its_range():
    rng, gray = np.random.default_rng(0), np.full((2, 2, 3), 100, np.uint8)  # Only brightness changes a flat gray.
    seen = [AUGMENTATIONS["color_jitter"](gray, rng)[0, 0, 0] for _ in range(300)]
    assert (min(seen), max(seen)) == pytest.approx((80, 120), abs=1)


@pytest.mark.parametrize("shape", [(375, 500), (300, 100), (3, 400), (400, 3), (1, 1)])
def test_random_boxes_are_distributed_as_torchvisions(transforms, shape):
    from scipy import stats

    pytest.importorskip("torch").manual_seed(0)
    crop, picture, rng = transforms.RandomResizedCrop(8), Image.new("L", shape[::-1]), np.random.default_rng(0)
    theirs = np.array([crop.get_params(picture, crop.scale, crop.ratio) for _ in range(600)])
    ours = np.array([random_box(*shape, rng) for _ in range(600)])
    assert stats.ks_2samp(ours, theirs, method="asymp").statistic.max() < 0.1


def test_random_resized_crop_sees_the_original_image(transforms):
    (crop,) = steps_for(["random_resized_crop"], 16)
    box = random_box(32, 40, np.random.default_rng(1))
    theirs = transforms.functional.resized_crop(Image.fromarray(IMAGE), *box, (16, 16))
    np.testing.assert_array_equal(crop(IMAGE, np.random.default_rng(1)), theirs)


@pytest.mark.parametrize(("size", "fraction", "short"), [(224, 0.875, 256), (32, 1.0, 32), (32, 0.9, 35)])
@pytest.mark.parametrize("shape", [(375, 500), (333, 251), (32, 32), (224, 224), (5, 71)])
def test_the_evaluation_view_is_torchvisions(transforms, shape, size, fraction, short):
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    theirs = transforms.CenterCrop(size)(transforms.Resize(short)(Image.fromarray(image)))
    ours = EvaluationImages(Split([image], np.zeros(1, np.int32), ("a",)), size, fraction)[0]
    np.testing.assert_array_equal(ours, np.asarray(theirs) / np.float32(255))


@pytest.mark.parametrize("fraction", [0.875, 0.9, 0.95, 1.0])
def test_the_bicubic_view_is_timms(fraction):
    timm_data = pytest.importorskip("timm.data")
    for size, shape in [(224, (375, 500)), (288, (333, 251)), (304, (400, 400)), (32, (32, 32))]:
        image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        theirs = timm_data.create_transform(size, interpolation="bicubic", crop_pct=fraction, mean=0, std=1)
        ours = EvaluationImages(Split([image], np.zeros(1, np.int32), ("a",)), size, fraction, interpolation="bicubic")
        np.testing.assert_array_equal(ours[0], theirs(Image.fromarray(image)).permute(1, 2, 0))


def test_real_photographs_are_seen_as_by_torchvision(transforms, shared_data):
    from torchvision.datasets import ImageFolder

    root = shared_data / "imagenette2-fullsize"
    theirs = ImageFolder(root / "train", transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)]))
    ours = load_split("custom", str(root), "train")
    assert (list(ours.class_names), ours.labels.tolist()) == (theirs.classes, theirs.targets)
    expected = np.stack([image for image, _ in theirs]) / np.float32(255)
    np.testing.assert_array_equal(EvaluationImages(ours, 224, 0.875)[:], expected)


def test_a_thin_strip_is_not_scaled_whole():
    strip = np.zeros((1, 1_000_000, 3), np.uint8)
    strip[:, 499_990:500_010] = 255
    assert (EvaluationImages(Split([strip], np.zeros(1, np.int32), ("a",)), 224)[0] == 1).all()
