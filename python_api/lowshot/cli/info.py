"""`info`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _installation() -> dict[str, Any]:
    import lowshot
    from lowshot_ext import build_info

    return {"lowshot": lowshot.__version__, **build_info()}


def _model(path: Path) -> dict[str, Any]:
    from lowshot.model.model_file import read_model
    from lowshot.runtime.devices import choose_device

    model = read_model(path, choose_device("cpu"))
    origin = model.expects.origin
    classes = zip(model.classes.tolist(), model.class_counts.tolist(), model.is_base.tolist(), strict=True)
    return {
        "method": model.specification,
        "features": model.expects.width,
        "columns": model.expects.columns,
        "backbone": origin and origin["name"],
        "image_size": origin and origin["preprocessing"]["size"],
        "revision": origin and origin.get("revision"),
        "prediction_only": model.prediction_only,
        "kept_rows": len(model.memory.example_rows if model.examples is None else model.examples.rows),
        "near_copies": model.near_copy_count,
        "unlabelled_rows": len(model.unlabelled),
        "classes": [{"label": label, "examples": count, "base": is_base} for label, count, is_base in classes],
    }


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        text = ", ".join(value) if isinstance(value, list) else "none" if value is None else value
        print(f"{name.replace('_', ' '):18}{text}")


def info(
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="A model to describe.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's classes and backbone; or, with no model, the versions and the backend that each op will use."""
    report = _model(model) if model else _installation()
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
