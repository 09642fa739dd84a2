import pytest

from tests.compatibility import surface


@pytest.mark.slow
def test_the_public_surface_is_the_promised_one(tmp_path):
    promised, found = set(surface.SNAPSHOT.read_text().splitlines()), surface.describe(tmp_path)
    assert not promised - found, "Users' programs rely on these."
    assert not found - promised, "To promise these for good, run `python -m tests.compatibility.surface`."
