"""RobustBench's five CIFAR families in PyTorch, written from their description and sharing no code with the zoo."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, size=3, stride=1, padding=None):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2 if padding is None else padding, bias=False)


def deepmind_pad(x, stride):
    return F.pad(x, (1, 1, 1, 1) if stride == 1 else (0, 1, 0, 1))


def stage(block, count, inputs, outputs, stride):
    return nn.Sequential(block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(count - 1)))


def under(name, module):
    """Puts `module` one level deeper in the state dict."""
    holder = nn.Sequential()
    holder.add_module(name, module)
    return holder


def wide_stages(block, depth, width):
    shapes = [(16, 16 * width, 1), (16 * width, 32 * width, 2), (32 * width, 64 * width, 2)]
    return [stage(block, (depth - 4) // 6, *shape) for shape in shapes]


def four_stages(block, depth, stem):
    counts = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]
    widths = [stem, *(stem * 2**n * (4 if depth == 50 else 1) for n in range(4))]
    stages = [stage(block, counts[n], widths[n], widths[n + 1], 2 if n else 1) for n in range(4)]
    return stages, widths[-1]


class WideBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.convShortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x):
        a = F.relu(self.bn1(x))
        return self.conv2(F.relu(self.bn2(self.conv1(a)))) + (self.convShortcut(a) if self.convShortcut else x)


class WideResNet(nn.Module):
    def __init__(self, depth, width, classes=10):
        super().__init__()
        self.conv1 = conv(3, 16)
        self.block1, self.block2, self.block3 = (under("layer", each) for each in wide_stages(WideBlock, depth, width))
        self.bn1, self.fc = nn.BatchNorm2d(64 * width), nn.Linear(64 * width, classes)

    def forward(self, x):
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(F.relu(self.bn1(x)).mean((2, 3)))


class DMWideBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride = stride
        self.batchnorm_0, self.conv_0 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride, 0)
        self.batchnorm_1, self.conv_1 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.shortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x):
        a = F.silu(self.batchnorm_0(x))
        y = self.conv_1(F.silu(self.batchnorm_1(self.conv_0(deepmind_pad(a, self.stride)))))
        return y + (self.shortcut(a) if self.shortcut else x)


class DMWideResNet(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.init_conv = conv(3, 16)
        self.layer = nn.Sequential(*(under("block", each) for each in wide_stages(DMWideBlock, depth, width)))
        self.batchnorm, self.logits = nn.BatchNorm2d(64 * width), nn.Linear(64 * width, 10)

    def forward(self, x):
        return self.logits(F.silu(self.batchnorm(self.layer(self.init_conv(x)))).mean((2, 3)))


class DMPreActBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride = stride
        self.batchnorm_0, self.conv_2d_1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride, 0)
        self.batchnorm_1, self.conv_2d_2 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.shortcut = conv(inputs, outputs, 3, stride, 0) if inputs != outputs else None

    def forward(self, x):
        y = self.conv_2d_1(deepmind_pad(F.silu(self.batchnorm_0(x)), self.stride))
        y = self.conv_2d_2(F.silu(self.batchnorm_1(y)))
        return y + (self.shortcut(deepmind_pad(x, self.stride)) if self.shortcut else x)


class DMPreActResNet(nn.Module):
    def __init__(self, depth, stem):
        super().__init__()
        self.conv_2d = conv(3, stem)
        (self.layer_0, self.layer_1, self.layer_2, self.layer_3), features = four_stages(DMPreActBlock, depth, stem)
        self.batchnorm, self.logits = nn.BatchNorm2d(features), nn.Linear(features, 10)

    def forward(self, x):
        x = self.layer_3(self.layer_2(self.layer_1(self.layer_0(self.conv_2d(x)))))
        return self.logits(F.silu(self.batchnorm(x)).mean((2, 3)))


class PreActBlock(nn.Module):
    def __init__(self, inputs, outputs, stride, reads_x):
        super().__init__()
        self.reads_x = reads_x
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.shortcut = nn.Sequential(conv(inputs, outputs, 1, stride)) if inputs != outputs else None

    def forward(self, x):
        a = F.relu(self.bn1(x))
        shortcut = self.shortcut(x if self.reads_x else a) if self.shortcut else x
        return self.conv2(F.relu(self.bn2(self.conv1(a)))) + shortcut


class PreActResNet(nn.Module):
    def __init__(self, depth, stem, *, bn, reads_x):
        super().__init__()
        self.conv1 = conv(3, stem)
        stages, features = four_stages(lambda *shape: PreActBlock(*shape, reads_x), depth, stem)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.bn, self.linear = nn.BatchNorm2d(features) if bn else None, nn.Linear(features, 10)

    def forward(self, x):
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear((F.relu(self.bn(x)) if self.bn else x).mean((2, 3)))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.make_branch(inputs, outputs, stride)
        projection = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if inputs != outputs else []
        self.shortcut = nn.Sequential(*projection)

    def make_branch(self, inputs, outputs, stride):
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs)

    def branch(self, x):
        return self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


class Bottleneck(BasicBlock):
    def make_branch(self, inputs, outputs, stride):
        inner = outputs // 4
        self.conv1, self.bn1 = conv(inputs, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = conv(inner, inner, 3, stride), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = conv(inner, outputs, 1), nn.BatchNorm2d(outputs)

    def branch(self, x):
        return self.bn3(self.conv3(F.relu(super().branch(x))))


class ResNet(nn.Module):
    def __init__(self, depth, stem):
        super().__init__()
        self.conv1, self.bn1 = conv(3, stem), nn.BatchNorm2d(stem)
        stages, features = four_stages(Bottleneck if depth == 50 else BasicBlock, depth, stem)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.linear = nn.Linear(features, 10)

    def forward(self, x):
        x = self.layer4(self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)))))))
        return self.linear(x.mean((2, 3)))


def randomised(build):
    """Builds a network with random weights and statistics, large enough that every branch affects the logits."""
    torch.manual_seed(0)
    network = build().eval().requires_grad_(False)
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.6 * torch.rand_like(tensor) - 0.3)
        elif tensor.ndim == 4:
            tensor.mul_(2)
    return network


def logits_and_gradient(network, images, mean, std, direction):
    """Returns the logits of NHWC `images` after normalisation, and the gradient of their product with `direction`."""
    pixels = torch.tensor(images, requires_grad=True)
    logits = network(((pixels - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2).contiguous())
    logits.backward(torch.tensor(direction))
    return logits.detach().numpy(), pixels.grad.numpy()
