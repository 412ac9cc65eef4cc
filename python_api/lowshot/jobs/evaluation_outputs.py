"""The files that `evaluate` writes, apart from the report."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lowshot.errors import InputError
from lowshot.evaluation.results import Results
from lowshot.io.atomic import PathLike, atomic_write, check_writable

_EXPORTS: dict[str, Callable[[Results], str]] = {
    ".md": Results.to_markdown,
    ".tex": Results.to_latex,
    ".csv": Results.to_csv,
}


def export_paths(export: PathLike | Sequence[PathLike] | None) -> list[Path]:
    """Check the files to export tables to.

    Args:
        export: one file, several or none.

    Returns:
        Their paths, each with an ending that names a format.
    """
    if export is None:
        return []
    paths = [Path(export)] if isinstance(export, (str, os.PathLike)) else [Path(path) for path in export]
    for path in paths:
        if path.suffix.lower() not in _EXPORTS:
            raise InputError(f"{path}: the name of an exported table must end in one of {', '.join(_EXPORTS)}")
    return paths


def check_outputs(outputs: Sequence[tuple[PathLike, str]], inputs: Sequence[PathLike]) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output.

    Args:
        outputs: every file to be written, with its format's usual ending.
        inputs: the files and folders that the user named.
    """
    for number, (output, ending) in enumerate(outputs):
        check_writable(output, *inputs, *(earlier for earlier, _ in outputs[:number]), ending=ending)


def _write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_results(results: Results, json_file: PathLike | None, exports: Sequence[Path]) -> None:
    """Write the results as JSON and as tables.

    Args:
        results: what to write.
        json_file: where to write every figure, if anywhere.
        exports: from `export_paths`.
    """
    if json_file:
        _write_text(json_file, json.dumps(results.to_json(), indent=1))
    for path in exports:
        _write_text(path, _EXPORTS[path.suffix.lower()](results))
