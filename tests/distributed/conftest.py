import os

import pytest


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning's launchers leave MASTER_PORT set."""
    original_environment = os.environ.copy()
    yield
    os.environ.clear()
    os.environ.update(original_environment)
