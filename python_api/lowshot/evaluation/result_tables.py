"""Results as tables of text. A method's name is the user's text, and stays text in every format."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from lowshot.evaluation.intervals import Interval
from lowshot.io.predictions import as_spreadsheet_text

if TYPE_CHECKING:
    from lowshot.evaluation.results import Results

# Wider than any table, so that a narrow terminal wraps lines and no digit is dropped.
_CONSOLE_WIDTH = 10_000
# Papers give N-way accuracy to two decimals, and accuracy among all classes to one.
_EPISODE_DECIMALS = 2
_TRIAL_DECIMALS = 1

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After the \\ that ends a row, these would be read as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def _titles(results: "Results", title: str) -> list[str]:
    """The headings of one figure. N-way episodes have a column for each of their two intervals."""
    return [f"{title} ± episodes", "± classes"] if results.is_episodic else [title]


def _cells(results: "Results", figure: Callable[..., Interval], sign: str = "", decimals: int = 1) -> list[str]:
    """The cells under `_titles`, for `Results.accuracy` or `Results.gain` with all but `interval` given."""
    over_classes = figure(interval="classes")
    if not results.is_episodic:
        return [over_classes.text(sign, decimals)]
    margin = "" if over_classes.margin is None else f"± {over_classes.margin:.{decimals}f}"
    return [figure(interval="episodes").text(sign, decimals), margin]


def gain_legend(results: "Results") -> str:
    """The legend of a table of `results` that shows gains."""
    return f"{results.legend} Gain is the paired difference from {results.reference}."


def table_with_gains(results: "Results", metrics: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """A table with a row for each number of shots and method.

    Args:
        results: what to show.
        metrics: each gets columns for accuracy and gain.

    Returns:
        The header and the rows.
    """
    header = ["method", "shots"]
    for metric in metrics:
        header += _titles(results, metric) + _titles(results, "gain")
    rows = []
    for shots in results.shots:
        for method in results.methods:
            row = [method, str(shots)]
            for metric in metrics:
                row += _cells(results, partial(results.accuracy, method, shots, metric))
                gains = _cells(results, partial(results.gain, method, shots, metric), sign="+")
                row += [""] * len(gains) if method == results.reference else gains
            rows.append(row)
    return header, rows


def paper_table(results: "Results", metrics: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """A table as papers lay it out, with a row for each method.

    Args:
        results: what to show.
        metrics: each gets a column for each number of shots.

    Returns:
        The header and the rows.
    """
    decimals = _EPISODE_DECIMALS if results.is_episodic else _TRIAL_DECIMALS
    columns = [(metric, shots) for metric in metrics for shots in results.shots]
    header = ["method"]
    for metric, shots in columns:
        header += _titles(results, f"{shots}-shot" if results.is_episodic else f"{metric}, {shots}-shot")
    rows = []
    for method in results.methods:
        row = [method]
        for metric, shots in columns:
            row += _cells(results, partial(results.accuracy, method, shots, metric), decimals=decimals)
        rows.append(row)
    return header, rows


def plain_text(results: "Results") -> str:
    """What the command prints of `results`: the summary, the main metrics with their gains, the legend and notes."""
    (first_title, *titles), rows = table_with_gains(results, results.main_metrics)
    table = Table(first_title, *(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    console = Console(
        file=text, width=_CONSOLE_WIDTH, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    console.print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    return "\n".join([results.summary, "", *lines, "", gain_legend(results), *results.notes])


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def markdown(results: "Results", metrics: Sequence[str]) -> str:
    """`paper_table` of `results` and `metrics` as Markdown, with a caption below it."""

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_MARKDOWN_SPECIAL.sub(r"\\\g<0>", _one_line(cell)) for cell in cells) + " |"

    header, rows = paper_table(results, metrics)
    alignment = "|:--|" + "--:|" * (len(header) - 1)
    return "\n".join([line(header), alignment, *map(line, rows), "", f"{results.summary} {results.legend}", ""])


def latex(results: "Results", metrics: Sequence[str]) -> str:
    """`paper_table` of `results` and `metrics` as a LaTeX table with a caption."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(_one_line(cell).translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    header, rows = paper_table(results, metrics)
    caption = f"{results.summary} {results.legend}".translate(_LATEX_ESCAPES)
    lines = [
        r"\begin{table}",
        r"\centering",
        r"\caption{" + caption + "}",
        r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}",
        r"\hline",
        line(header),
        r"\hline",
        *map(line, rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def comma_separated(results: "Results") -> str:
    """The records of `results` as CSV."""
    records = results.records()
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(record | {"method": as_spreadsheet_text(record["method"])} for record in records)
    return text.getvalue()
