"""Features that were computed before, by the content of the image."""

import hashlib
import json
import os
import sqlite3
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lowshot.images.decoding import decodes_as_in_cache_format_1
from lowshot.images.origin import deciding_facts

# It rises whenever an image may be decoded to other pixels than before.
FORMAT = 2
_FORMAT_1_PREPROCESSING = ("size", "crop", "mean", "std")
_FORMAT_1_BEHAVIOUR = {"interpolation": "bicubic", "crop_mode": "center", "mirror": False}
_STORED_TYPE = "<f4"
_WAIT_SECONDS = 30


def digest(data: bytes | np.ndarray) -> bytes:
    """The SHA-256 of a file's bytes, or of an array's shape and values."""
    return hashlib.sha256(data if isinstance(data, bytes) else str(data.shape).encode() + data.tobytes()).digest()


def cache_folder() -> Path | None:
    """Where features are kept, or None if the cache is off."""
    chosen = os.environ.get("LOWSHOT_CACHE")
    if chosen == "off":
        return None
    return Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowshot")


def _file_name(version: int, facts: dict[str, Any]) -> str:
    return f"features-{version}-{digest(json.dumps(facts, sort_keys=True).encode()).hex()[:24]}.sqlite"


def _format_1_name(origin: dict[str, Any]) -> str | None:
    """The file in which format 1 kept this backbone's features, unless it ran the backbone in another way."""
    preprocessing = origin["preprocessing"]
    old_preprocessing = {name: preprocessing[name] for name in _FORMAT_1_PREPROCESSING}
    # With some versions of timm, it changed Swin's windows.
    if preprocessing != old_preprocessing | _FORMAT_1_BEHAVIOUR or origin["model_args"] or "swin" in origin["name"]:
        return None
    return _file_name(1, {"name": origin["name"], "preprocessing": old_preprocessing, "checksum": origin["checksum"]})


class _Database:
    """One SQLite file, shared by threads. Its transactions survive a kill, a full disk and other runs beside it.

    After any error it warns, and then acts as if it were empty.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        with self._guarded():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Opening a file that exists, even to touch it, could drop the locks of this process's other connections.
            if not path.exists():
                path.touch(mode=0o600)
            self.connection = sqlite3.connect(path, timeout=_WAIT_SECONDS, check_same_thread=False)
            self.connection.execute("create table if not exists features (image blob primary key, vector blob)")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                warnings.warn(f"going on without the feature cache {self.path}: {error}", stacklevel=1)
                self.close()

    def get(self, key: bytes) -> np.ndarray | None:
        row = None
        with self._guarded():
            if self.connection:
                row = self.connection.execute("select vector from features where image = ?", (key,)).fetchone()
        return np.frombuffer(row[0], _STORED_TYPE) if row else None

    def put(self, vectors: Mapping[bytes, np.ndarray], origin: str) -> None:
        rows = [(key, vector.astype(_STORED_TYPE).tobytes()) for key, vector in vectors.items()]
        with self._guarded():
            if self.connection:
                with self.connection:
                    self.connection.executemany("insert or replace into features values (?, ?)", rows)
                    self.connection.execute("create table if not exists origins (json text primary key)")
                    self.connection.execute("insert or ignore into origins values (?)", (origin,))

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None


class FeatureCache:
    """The features of one backbone at one precision. Several threads may read it at once.

    Args:
        origin: the backbone's.
        precision: the name of the type that the network computes in.
    """

    def __init__(self, origin: dict[str, Any], precision: str) -> None:
        self._origin = json.dumps(origin | {"precision": precision})
        self._database: _Database | None = None
        self._format_1_database: _Database | None = None
        if folder := cache_folder():
            self._database = _Database(folder / _file_name(FORMAT, deciding_facts(origin) | {"precision": precision}))
            old_name = _format_1_name(origin)
            if old_name and self._database.connection and (folder / old_name).is_file():
                self._format_1_database = _Database(folder / old_name)

    def get(self, key: bytes, data: bytes | np.ndarray) -> np.ndarray | None:
        """An image's features [D], or None, given its `digest` and its content."""
        vector = self._database.get(key) if self._database else None
        if vector is None and self._format_1_database:
            vector = self._format_1_database.get(key)
            if vector is not None and not decodes_as_in_cache_format_1(data):
                return None
        return vector

    def put(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        """Keeps features [D], each under its image's `digest`."""
        if self._database and vectors:
            self._database.put(vectors, self._origin)

    def close(self) -> None:
        """Closes the files. No thread may still be reading."""
        for database in (self._database, self._format_1_database):
            if database:
                database.close()
