"""`info`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lowshot


def _installation() -> dict[str, Any]:
    from lowshot_ext import build_info

    return {"lowshot": lowshot.__version__, **build_info()}


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        text = ", ".join(value) if isinstance(value, list) else "none" if value is None else value
        print(f"{name.replace('_', ' '):18}{text}")


def info(
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="A model to describe.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's classes and backbone; or, with no model, the versions and the backend that each op will use."""
    report = lowshot.Classifier.load(model, "cpu").describe() if model else _installation()
    if as_json:
        print(json.dumps(report, indent=1))
    elif model:
        classes = report.pop("classes")
        _print_facts(report)
        print(f"\nexamples  {'kind':10}class")
        for entry in classes:
            print(f"{entry['examples']:8}  {'base' if entry['base'] else 'few-shot':10}{entry['label']}")
    else:
        backends = report.pop("backends")
        _print_facts(report)
        print(f"\n{'backend=auto':26}{'cpu':8}cuda")
        for op, chosen in backends.items():
            print(f"{op:26}{chosen['cpu']:8}{chosen['cuda']}")
        if report["gpu"] is None:
            print("\ntorch finds no GPU here. Where there is one, auto picks the kernels that load and pass a check.")
