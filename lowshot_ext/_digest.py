"""The fingerprint that ties a compiled extension to its sources. setup.py runs this file too."""

import hashlib
from pathlib import Path


def source_digest(csrc: Path) -> str:
    """Returns a short hash of the C++ and CUDA files under `csrc`."""
    digest = hashlib.sha256()
    for path in sorted(csrc.rglob("*")):
        if path.suffix in {".h", ".cpp", ".cu"}:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
