"""Implements ResNeXt: Xie et al., "Aggregated Residual Transformations for Deep Neural Networks" (2017).

It is a ResNet whose bottlenecks are twice as wide inside, with a grouped 3x3 convolution.
"""

from functools import partial

from arobust.models.resnet import ResNet, bottleneck_branch

resnext50 = partial(ResNet, (3, 4, 6, 3), partial(bottleneck_branch, narrowing=2, groups=32))
resnext29_cifar = partial(
    ResNet, (3, 3, 3), partial(bottleneck_branch, narrowing=2, groups=2), (256, 512, 1024), stem_size=1
)
