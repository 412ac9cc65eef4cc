"""Features that were computed before, by the content of the image."""

import hashlib
import os
import sqlite3
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FORMAT = 1


def digest(data: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(data if isinstance(data, bytes) else str(data.shape).encode() + data.tobytes()).digest()


def cache_folder() -> Path | None:
    chosen = os.environ.get("LOWSHOT_CACHE")
    if chosen == "off":
        return None
    return Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowshot")


class FeatureCache:
    """One SQLite file for each backbone. Its transactions survive a kill, a full disk and other runs beside it."""

    def __init__(self, identity: str) -> None:
        self.database: sqlite3.Connection | None = None
        if folder := cache_folder():
            self.path = folder / f"features-{FORMAT}-{digest(identity.encode()).hex()[:24]}.sqlite"
            with self._optional():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)
                self.database = sqlite3.connect(self.path, timeout=30)
                self.database.execute("create table if not exists features (image blob primary key, vector blob)")

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            warnings.warn(f"going on without the feature cache {self.path}: {error}", stacklevel=1)
            self.close()

    def get(self, digests: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        if self.database:
            with self._optional():
                query = f"select image, vector from features where image in ({','.join('?' * len(digests))})"
                return {key: np.frombuffer(vector, "<f4") for key, vector in self.database.execute(query, digests)}
        return {}

    def put(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        if self.database and vectors:
            with self._optional(), self.database:
                rows = ((key, vector.astype("<f4").tobytes()) for key, vector in vectors.items())
                self.database.executemany("insert or replace into features values (?, ?)", rows)

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None
