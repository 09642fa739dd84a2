"""Other libraries' pretrained models, live. They are downloaded from Hugging Face, so CI leaves them out."""

import numpy as np
import pytest

import arobust

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("optimised")]

IMAGENETTE_IN_IMAGENET = np.array([0, 217, 482, 491, 497, 566, 569, 571, 574, 701])


def from_timm():
    model = pytest.importorskip("timm").create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    return model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]


def from_transformers():
    transformers, name = pytest.importorskip("transformers"), "google/vit-base-patch16-224"
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return transformers.AutoModelForImageClassification.from_pretrained(name), processor.image_mean, processor.image_std


@pytest.mark.parametrize("load", [from_timm, from_transformers])
def test_clean_verdicts_are_the_librarys_own_and_pgd_breaks_them(load, real_data, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # or transformers asks for another package, to download compiled layers
    network, mean, std = load()
    model = torch.nn.Sequential(pytest.importorskip("torchvision.transforms.v2").Normalize(mean, std), network)
    images, classes = arobust.load_data("imagenette", directory=real_data)
    images, labels = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), IMAGENETTE_IN_IMAGENET[classes]
    found = arobust.evaluate(model, images, labels, eps={"linf": 0}, suite="pgd")
    with torch.no_grad():
        outputs = [model.eval()(batch) for batch in images.split(20)]
    expected = torch.cat([getattr(each, "logits", each) for each in outputs]).argmax(1).numpy() == labels
    print(f"{load.__name__}: {expected.sum()} of {len(expected)} correct")
    assert found.correct["clean"].tolist() == expected.tolist() and expected.mean() > 0.5
    some = np.flatnonzero(expected)[::60]
    assert not arobust.evaluate(model, images[some], labels[some], eps={"linf": 4 / 255}, suite="pgd").robust.any()
