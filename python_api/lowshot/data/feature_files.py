"""Reads features and class lists from files."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from lowshot.data.arrays import as_features, as_labels, check_size
from lowshot.errors import InputError, about


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    members = [member for member in archive.namelist() if member.lower() == f"{name}.npy"]
    if len(members) != 1:
        found = ", ".join(member.removesuffix(".npy") for member in archive.namelist()[:10]) or "nothing"
        raise InputError(f"needs one array called '{name}', but holds {found}")
    with archive.open(members[0]) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
        if dtype.hasobject:
            fix = "labels.astype(str)" if name == "labels" else "np.stack(features)"
            raise InputError(f"'{name}' holds pickled Python objects, which are not loaded; save {fix} instead")
        if name == "features":
            check_size(shape)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _read_npz(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [_read_array(archive, name) for name in names]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(
            "not an .npz file, or damaged; write it with np.savez(path, features=..., labels=...)"
        ) from error


def read_features(path: Path) -> np.ndarray:
    with about(path):
        return as_features(*_read_npz(path, "features"))


def read_labelled(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with about(path):
        features, labels = _read_npz(path, "features", "labels")
        return as_features(features), as_labels(labels, len(features))


def read_class_list(path: Path, labels: np.ndarray) -> np.ndarray:
    """The labels that a text file names, one to a line."""
    with about(path):
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise InputError("is not UTF-8 text; save it as UTF-8") from error
        names = np.unique(labels)
        spelled = {str(name): place for place, name in enumerate(names.tolist())}
        if names.dtype.kind == "f":
            spelled |= {str(int(name)): place for place, name in enumerate(names)}
        places = set()
        for number, line in enumerate(lines, 1):
            place = spelled.get(line, spelled.get(line.strip()))
            if place is None and line.strip():
                raise InputError(f"line {number} names {line.strip()!r}, which is not a class in the data")
            places.add(place)
        if not places - {None}:
            raise InputError("names no class")
        return names[sorted(place for place in places if place is not None)]
