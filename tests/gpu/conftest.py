import os
import runpy
from pathlib import Path
from unittest import mock

import pytest

from tests.gpu.interpreter import quicker_interpreter  # noqa: F401
from tests.pretend_gpus import deterministic, gpu  # noqa: F401


@pytest.fixture
def setup_script():
    """The names in setup.py. Loading them builds nothing, and tries no compiler."""
    with mock.patch("setuptools.setup"), mock.patch.dict(os.environ, LOWSHOT_CUDA="0"):
        return runpy.run_path(Path(__file__).parents[2] / "setup.py")
