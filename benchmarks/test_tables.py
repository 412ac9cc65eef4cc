"""Reading a large CSV, against `pandas.read_csv`. The limit is 1.5 times its time."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import torch

from benchmarks.cases import Case, Plain, each_way
from lowshot.io.sources import open_data

ROWS = 100_000
DIMENSIONS = 512
CLASSES = 100
CHECKED_ROWS = slice(None, None, 1000)


def inputs(setting):
    """A folder that holds the table, and is deleted once nothing refers to it."""
    rng = np.random.default_rng(0)
    columns = {f"f{place}": rng.standard_normal(ROWS, np.float32) for place in range(DIMENSIONS)}
    columns["label"] = [f"class {number}" for number in rng.integers(CLASSES, size=ROWS)]
    folder = tempfile.TemporaryDirectory()
    pyarrow.csv.write_csv(pyarrow.table(columns), Path(folder.name, "features.csv"))
    return (folder,)


def ours(folder, backend):
    return torch.tensor(open_data(Path(folder.name, "features.csv"), need_labels=True).features[CHECKED_ROWS])


def read_csv(folder):
    return torch.tensor(pd.read_csv(Path(folder.name, "features.csv")).iloc[CHECKED_ROWS, :-1].to_numpy(np.float32))


@each_way([Case("Reading a CSV", "100,000 x 512", inputs, Plain(ours), {"pandas": Plain(read_csv)}, devices=("cpu",))])
def test_tables(measure):
    measure(tolerance=1e-7)
