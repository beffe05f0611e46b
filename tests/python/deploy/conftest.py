import pytest

from .tools import Fakes


@pytest.fixture
def fakes(tmp_path):
    return Fakes(tmp_path / "fakes")
