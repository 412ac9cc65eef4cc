"""`info`."""

import json
from typing import Annotated

from typer import Option


def info(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show versions, what was compiled, and the backend that each op will use."""
    import lowshot
    from lowshot_ext import build_info

    report = {"lowshot": lowshot.__version__, **build_info()}
    if as_json:
        print(json.dumps(report, indent=1))
        return
    backends = report.pop("backends")
    for name, value in report.items():
        print(f"{name.replace('_', ' '):18}{'none' if value is None else value}")
    print(f"\n{'backend=auto':26}{'cpu':8}cuda")
    for op, chosen in backends.items():
        print(f"{op:26}{chosen['cpu']:8}{chosen['cuda']}")
    if report["gpu"] is None:
        print("\ntorch finds no GPU here. On a machine with one, auto picks the kernels that load and pass a check.")
