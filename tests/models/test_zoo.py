import pytest

from arobust.experiment.listing import count_parameters


@pytest.mark.parametrize(("name", "count"), [("pvtv2_b1_cifar", 12_406_474), ("resnet50_cifar", 23_520_842)])
def test_parameter_count(name, count):
    assert count_parameters(name, 10) == count
