"""What import-linter does not check of the layout."""

from pathlib import Path

import lowshot

LIBRARY = Path(lowshot.__file__).parent


def test_few_modules_lie_loose():
    assert len(list(LIBRARY.glob("*.py"))) <= 4
