"""What import-linter does not check of the layout."""

from collections import Counter
from pathlib import Path

import lowshot
import lowshot_ext

LIBRARY = Path(lowshot.__file__).parent
OPS = Path(lowshot_ext.__file__).parent


def test_few_modules_lie_loose():
    assert len(list(LIBRARY.glob("*.py"))) <= 4


def test_no_two_modules_share_a_name():
    """Only the ops do, where a name stands for the same part of each."""
    in_library = [path.stem for path in LIBRARY.rglob("*.py") if path.stem != "__init__"]
    packages = [path.parent.name for path in LIBRARY.rglob("__init__.py")]
    in_ops = {path.stem for path in OPS.rglob("*.py")}
    assert [name for name, count in Counter([*in_library, *packages, *in_ops]).items() if count > 1] == []
