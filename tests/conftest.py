from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and rivals' panels beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return folder
