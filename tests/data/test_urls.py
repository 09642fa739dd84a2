from pathlib import Path

import pytest

from arobust.data import ExtraImages, corruptions, load_split
from arobust.errors import UserError

URL = "https://me:SECRET@example.invalid/data?key=SECRET"
USES = {
    "data.dir": lambda url: load_split("custom", url, "test"),
    "data.test_list": lambda url: load_split("digits", "", "test", image_list=url),
    "data.extra": lambda url: ExtraImages(url, 10),
    "eval.corruptions_dir": lambda url: corruptions.find(
        "cifar10", load_split("digits", "", "test"), directory=url, data_dir="", image_size=32, crop_fraction=1, seed=0
    ),
}


@pytest.mark.parametrize("key", USES)
def test_a_url_in_place_of_a_path_is_refused_and_not_repeated(key):
    for url in (URL, str(Path(URL).absolute())):
        with pytest.raises(UserError, match=f"{key} is a URL") as caught:
            USES[key](url)
        assert "SECRET" not in str(caught.value)
