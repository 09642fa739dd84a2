import json
import shutil
from collections import Counter

import pytest
from flax import nnx

import arobust
from arobust.config import config_files, keys, paper, parsing, validation
from arobust.config.schema import Settings
from arobust.models import zoo
from arobust.training import checks
from arobust.weights import networks
from arobust.workflows import job
from tests.helpers import ROOT


@pytest.mark.parametrize("name", arobust.list_configs())
def test_every_config_resolves_and_validates(name, caplog):
    for variation in ("", "trades", "vanilla+nodecay", *(["autoaugment"] if name.startswith("imagenet") else [])):
        settings = config_files.load_settings(f"{name}:{variation}")
        job.check_settings(settings)
        validation.check_batch(settings, device_count=8)
    entry = zoo.find(settings.model.name)
    if name.partition("_")[2] in paper.ARCHITECTURES and settings.data.name != "digits":
        assert (f"{settings.data.name}_{entry.family}", entry.image_size) == (name, settings.data.image_size)
    assert not caplog.records


def test_there_is_a_config_for_each_row_of_the_papers_tables():
    rows = Counter(name.split("_")[0] for name in arobust.list_configs() if name != "cifar10_fast")
    assert [rows[data] for data in ("cifar10", "imagenette", "cifar100", "imagenet")] == [20, 20, 6, 2]
    rates = Counter(
        arobust.get_config(name).optimizer.learning_rate for name in arobust.list_configs() if "tte_" in name
    )
    assert rates == {1e-3: 6, 2.5e-4: 14}


def test_the_224_px_recipes():
    config = arobust.get_config("imagenette_pvtv2:autoaugment")
    assert (config.attack.steps, config.attack.relative_step_size, config.attack.warmup_epochs) == (20, 1 / 15, 20)
    assert "autoaugment_imagenet" in config.data.augmentation
    assert config.eval.eps.to_dict().items() >= {"linf": 8 / 255, "l2": 8, "l1": 1600}.items()
    assert arobust.get_config("imagenet_vit").attack.eps == 4 / 255
    with pytest.raises(arobust.UserError, match="224 px"):
        arobust.get_config("cifar10_vit:autoaugment")


def test_short_keeps_the_network_and_the_radius_and_combines_with_a_method():
    paper, short = arobust.get_config("cifar10_pvtv2"), arobust.get_config("cifar10_pvtv2:short+trades")
    assert (short.model, short.attack.eps) == (paper.model, paper.attack.eps)
    assert (short.train.method, short.train.epochs, short.data.augmentation) == ("trades", 3, ("flip",))


def test_the_flagship_is_the_papers_recipe():
    config = arobust.get_config("cifar10_pvtv2")
    assert (config.train.method, config.train.epochs, config.train.batch_size) == ("pgd", 100, 128)
    assert (config.optimizer.learning_rate, config.optimizer.weight_decay) == (2.5e-4, 0.05)
    assert (config.attack.eps, config.attack.steps, config.attack.relative_step_size) == (8 / 255, 15, 0.1)
    assert config.eval.eps.to_dict().items() >= {"linf": 8 / 255, "l2": 1.5, "l1": 40}.items()
    with pytest.raises(AttributeError):
        config.attack.epz = 1


def test_a_copy_works_anywhere_and_takes_variations(tmp_path):
    copy = shutil.copy(ROOT / "configs" / "cifar10_pvtv2.py", tmp_path / "mine é.py")
    config = arobust.get_config(f"{copy}:vanilla+nodecay")
    assert (config.model.name, config.train.method, config.optimizer.weight_decay) == (
        "pvtv2_b1_cifar",
        "vanilla",
        0,
    )


def test_a_config_may_read_its_own_argument(tmp_path):
    (tmp_path / "c.py").write_text("def get_config(size='1'):\n    return {'train': {'epochs': int(size)}}\n")
    assert [arobust.get_config(f"{tmp_path}/c.py{end}").train.epochs for end in ("", ":7")] == [1, 7]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines no get_config"),
        ("def get_config():\n    pass", "must return"),
        ("def get_config(:", "SyntaxError"),
        ("import arobust\ndef get_config():\n    arobust.recipe('digits').attack.epz = 1", "line 3"),
    ],
)
def test_a_broken_config_file_is_explained(tmp_path, source, message):
    (tmp_path / "c.py").write_text(source)
    with pytest.raises(arobust.UserError, match=message):
        arobust.get_config(str(tmp_path / "c.py"))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("attack.eps", "8/255", 8 / 255),
        ("attack.eps", "0.5/255", 0.5 / 255),
        ("attack.norm", "Linf", "linf"),
        ("eval.eps.l1", "12", 12.0),
        ("eval.norms", "linf,l2", ("linf", "l2")),
        ("eval.norms", "('l1',)", ("l1",)),
        ("eval.examples", "1e3", 1000),
        ("eval.examples", "all", None),
        ("data.augmentation", "", ()),
        ("data.mean", "[0.5, 0.4, 0.3]", (0.5, 0.4, 0.3)),
    ],
)
def test_values_are_read_as_people_type_them(key, text, value):
    assert keys.values(parsing.to_settings({key: text}))[key] == value


def test_steps_that_cannot_reach_the_radius_give_a_warning(caplog):
    checks.review_settings(parsing.to_settings({"attack.steps": 3}))
    assert "30% of the radius" in caplog.text


def test_every_key_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in keys.values(Settings()) if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "value"),
    [("34", 34), ("1/4", 0.25), ("false", False), ("silu", "silu"), ("'7'", "7"), ("1,2", (1, 2)), ("None", None)],
)
def test_an_option_is_read_as_a_python_value_and_survives_being_stored(text, value):
    settings = parsing.to_settings(parsing.from_flags({"model.options.mine": text}))
    assert settings.model.options == {"mine": value} and type(settings.model.options["mine"]) is type(value)
    assert parsing.to_settings(json.loads(json.dumps(keys.nested(settings)))) == settings


def factory(num_classes, depth=1):
    return nnx.Sequential(*(nnx.Linear(num_classes, num_classes, rngs=nnx.Rngs(0)) for _ in range(depth)))


def test_options_reach_a_factory_and_unknown_ones_are_refused():
    config = arobust.get_config("quickstart")
    config.model.name, config.model.options.depth = f"{__name__}:factory", 3
    assert len(networks.build(parsing.to_settings(config), 2).layers) == 3
    for option, message in (("deep", "Choose from: depth"), ("num_classes", "cannot be set")):
        with pytest.raises(arobust.UserError, match=message):
            networks.build(parsing.override(parsing.to_settings(config), {f"model.options.{option}": 1}), 2)
