"""Says what the tests expect of each network, and which networks each selection of tests covers."""

from arobust.models import zoo
from tests.rotation import in_rotation

# The classes, parameters and multiply-accumulates of the PyTorch networks that ours follow.
COUNTS = {
    "resnet50_cifar": (10, 23_520_842, 1_297_829_888),
    "preactresnet50_cifar": (10, 23_509_066, 1_297_829_888),
    "resnext29_cifar": (10, 9_128_778, 1_409_492_992),
    "wrn40_10_cifar": (10, 55_856_330, 8_074_483_968),
    "vgg16_cifar": (10, 14_728_266, 313_201_664),
    "densenet_cifar": (10, 1_121_860, 296_207_022),
    "vit_cifar": (10, 9_786_378, 641_215_488),
    "cpvt_cifar": (10, 9_495_562, 641_248_256),
    "mixer_cifar": (10, 681_746, 77_071_616),
    "poolformer_s12_cifar": (10, 11_398_666, 231_809_024),
    "swin_t_cifar": (10, 27_428_086, 1_242_078_720),
    "vitae_s_cifar": (10, 22_806_282, 105_539_840),
    "cct7_cifar": (10, 3_760_139, 1_181_616_640),
    "mobilevit_s_cifar": (10, 5_003_120, 130_658_560),
    "botnet50_cifar": (10, 18_827_082, 1_267_159_040),
    "ceit_t_cifar": (10, 5_560_330, 24_538_848),
    "coatnet0_cifar": (10, 16_997_816, 67_455_488),
    "cvt13_cifar": (10, 19_547_466, 82_092_032),
    "levit128s_cifar": (10, 7_006_522, 86_888_192),
    "pvtv2_b1_cifar": (10, 12_406_474, 152_811_520),
    "resnet50": (10, 23_528_522, 4_087_156_736),
    "preactresnet50": (10, 23_520_842, 4_087_156_736),
    "resnext50": (10, 23_000_394, 4_228_452_352),
    "wide_resnet50": (10, 66_854_730, 11_395_993_600),
    "vgg16": (10, 134_309_962, 15_466_209_280),
    "densenet201": (10, 18_112_138, 4_289_465_088),
    "vit_s16": (10, 21_669_514, 4_598_502_144),
    "cpvt_s": (10, 21_597_706, 4_599_179_520),
    "mixer_s16": (10, 18_020_394, 3_776_451_584),
    "poolformer_s24": (10, 20_881_098, 3_390_000_000),
    "swin_t": (10, 27_527_044, 4_489_806_336),
    "vitae_s": (10, 22_806_282, 5_575_887_104),
    "cct14": (10, 21_986_123, 5_521_521_408),
    "mobilevit_s": (10, 5_003_120, 1_340_618_176),
    "botnet50": (10, 18_847_050, 4_040_000_000),
    "ceit_t": (10, 5_597_194, 1_287_223_008),
    "coatnet1": (10, 32_410_304, 7_056_120_320),
    "cvt13": (10, 17_589_066, 4_277_871_616),
    "levit256": (10, 17_871_982, 1_126_238_464),
    "pvtv2_b2": (10, 24_854_986, 4_026_227_712),
    "vit_b16": (1000, 86_567_656, 17_563_828_224),
    "resnet101": (1000, 44_549_160, 7_801_405_440),
}

# The published counts of the usual baselines.
BASELINES = {
    "resnet18_cifar": (10, 11_173_962),
    "preactresnet18_cifar": (10, 11_172_170),
    "wrn28_10_cifar": (10, 36_479_194),
    "wrn34_10_cifar": (10, 46_160_474),
    "resnet18": (1000, 11_689_512),
    "wrn_cifar": (10, 36_479_194),
    "dm_wrn_cifar": (10, 36_479_194),
    "dm_preactresnet_cifar": (10, 12_548_426),
    "preactresnet_cifar": (10, 11_172_170),
    "resnet_cifar": (10, 11_173_962),
}


def gradient_tolerance(family):
    """Rounding flips a few of a CNN's millions of ReLUs, and each flip moves the gradient by about 1e-3."""
    cnns = ("resnet", "preactresnet", "resnext", "wideresnet", "vgg", "densenet", "botnet")
    return 3e-2 if family in cnns else 1e-4


def smallest_size(name):
    """At 224 px the sums are larger but the code is the same, so the smallest size with a 2x2 last map will do."""
    entry = zoo.find(name)
    return 32 if entry.image_size == 32 else max(entry.size_step, 64)


# The other families have no softmax attention, or add a bias to its logits.
FUSING_FAMILIES = ("vit", "cpvt", "vitae", "cct", "mobilevit", "ceit", "cvt", "pvtv2", "metaformer")


def cases(quick, always=()):
    """Lists every network as a test case: `quick` ones run by default, and CI adds `always` and three in rotation."""
    return in_rotation(zoo.MODELS, 3, quick=quick, always=always)
