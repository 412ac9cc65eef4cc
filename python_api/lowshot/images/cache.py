"""Keeps the features and the brightness of images between runs, under the digest of each image's content."""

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
from lowshot.images.pixel_values import Brightness

# This number rises whenever an image may be decoded to other pixels than before.
FORMAT = 2
_FORMAT_1_PREPROCESSING = ("size", "crop", "mean", "std")
_FORMAT_1_BEHAVIOUR = {"interpolation": "bicubic", "crop_mode": "center", "mirror": False}
# The number in this name rises whenever `measure_brightness` changes.
_BRIGHTNESS_FILE = "brightness-1.sqlite"
_WAIT_SECONDS = 30


def digest(data: bytes | np.ndarray) -> bytes:
    """Returns the SHA-256 of a file's bytes, or of an array's shape and values."""
    return hashlib.sha256(data if isinstance(data, bytes) else str(data.shape).encode() + data.tobytes()).digest()


def _cache_folder() -> Path | None:
    """Returns the cache's folder, or None if the cache is off."""
    chosen = os.environ.get("LOWSHOT_CACHE")
    if chosen == "off":
        return None
    return Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowshot")


def _file_name(version: int, facts: dict[str, Any]) -> str:
    return f"features-{version}-{digest(json.dumps(facts, sort_keys=True).encode()).hex()[:24]}.sqlite"


def _format_1_name(origin: dict[str, Any]) -> str | None:
    """Names the file in which format 1 kept this backbone's features, unless it ran the backbone in another way."""
    preprocessing = origin["preprocessing"]
    old_preprocessing = {name: preprocessing[name] for name in _FORMAT_1_PREPROCESSING}
    # With some versions of timm, format 1 changed Swin's windows.
    if preprocessing != old_preprocessing | _FORMAT_1_BEHAVIOUR or origin["model_args"] or "swin" in origin["name"]:
        return None
    return _file_name(1, {"name": origin["name"], "preprocessing": old_preprocessing, "checksum": origin["checksum"]})


class _Database:
    """One SQLite file of vectors, shared by threads. It survives a kill, a full disk and other runs beside it.

    After any error it warns, and then acts as if it were empty.
    """

    def __init__(self, path: Path, stored_type: str = "<f4") -> None:
        self.path = path
        self.stored_type = stored_type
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
        return np.frombuffer(row[0], self.stored_type) if row else None

    def put(self, vectors: Mapping[bytes, np.ndarray], origin: str | None = None) -> None:
        rows = [(key, vector.astype(self.stored_type).tobytes()) for key, vector in vectors.items()]
        with self._guarded():
            if self.connection:
                with self.connection:
                    self.connection.executemany("insert or replace into features values (?, ?)", rows)
                    if origin:
                        self.connection.execute("create table if not exists origins (json text primary key)")
                        self.connection.execute("insert or ignore into origins values (?)", (origin,))

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None


class FeatureCache:
    """The features of one backbone at one precision and white level. Several threads may read it at once.

    Args:
        origin: the backbone's.
        precision: the name of the type that the network computes in.
        white_level: each level has a file of its own. None is for 8-bit images, and for deep ones scaled alone.
    """

    def __init__(self, origin: dict[str, Any], precision: str, white_level: float | None) -> None:
        settings: dict[str, Any] = {"precision": precision}
        if white_level is not None:
            settings["white_level"] = white_level
        self._origin = json.dumps(origin | settings)
        self._database: _Database | None = None
        self._format_1_database: _Database | None = None
        if folder := _cache_folder():
            self._database = _Database(folder / _file_name(FORMAT, deciding_facts(origin) | settings))
            old_name = _format_1_name(origin) if white_level is None else None
            if old_name and self._database.connection and (folder / old_name).is_file():
                self._format_1_database = _Database(folder / old_name)

    def get(self, key: bytes, data: bytes | np.ndarray) -> np.ndarray | None:
        """Returns an image's features [D], or None, given its `digest` and its content."""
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


class BrightnessCache:
    """The brightness of deep files, which is the same for every backbone. Several threads may read it at once."""

    def __init__(self) -> None:
        folder = _cache_folder()
        self._database = _Database(folder / _BRIGHTNESS_FILE, stored_type="<f8") if folder else None

    def get(self, key: bytes) -> Brightness | None:
        """Returns the brightness of the file whose `digest` is `key`, or None if it has not been measured."""
        vector = self._database.get(key) if self._database else None
        return None if vector is None else Brightness(*vector.tolist())

    def put(self, measured: Mapping[bytes, Brightness]) -> None:
        """Keeps each brightness under its file's `digest`."""
        if self._database and measured:
            self._database.put({key: np.array(brightness) for key, brightness in measured.items()})

    def close(self) -> None:
        """Closes the file. No thread may still be reading."""
        if self._database:
            self._database.close()
