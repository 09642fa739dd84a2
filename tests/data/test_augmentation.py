import numpy as np
import pytest
from PIL import Image

from arobust.data import AUGMENTATIONS
from arobust.data.autoaugment import CIFAR10_POLICY, OPERATIONS, autoaugment

# Low in contrast, so that autocontrast has something to do, and not square, so that axes cannot be swapped.
IMAGE = np.random.default_rng(0).integers(20, 230, size=(32, 40, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("torchvision.transforms.autoaugment")


def squash(name):
    return name.replace("_", "").lower()


def outcomes(augment, draws):
    rng = np.random.default_rng(0)
    return [augment(IMAGE, rng).tobytes() for _ in range(draws)]


def test_policy_is_torchvisions(reference):
    def normalise(policy):
        return [[(squash(name), *rest) for name, *rest in pair] for pair in policy]

    theirs = reference.AutoAugment(reference.AutoAugmentPolicy.CIFAR10).policies
    assert normalise(CIFAR10_POLICY) == normalise(theirs)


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


def test_pad_crop_gives_exactly_the_81_shifts():
    padded = np.pad(IMAGE, ((4, 4), (4, 4), (0, 0)))
    shifts = {padded[top : top + 32, left : left + 40].tobytes() for top in range(9) for left in range(9)}
    assert set(outcomes(AUGMENTATIONS["pad_crop"], 1000)) == shifts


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
