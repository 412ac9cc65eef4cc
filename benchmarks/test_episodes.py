"""N-way evaluation against EasyFSL: `pip install --no-deps easyfsl`, beside pandas, torchvision and tqdm."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.cases import Case, Plain, each_way
from benchmarks.features import real_classes
from lowshot import evaluate

WAYS = 5
SHOTS = 5
QUERIES = 15
OPTIONS = {"base_classes": [], "ways": WAYS, "shots": SHOTS, "queries": QUERIES, "tasks": 1000}


def inputs(setting):
    rows = real_classes(setting, 20, 300)
    features = rows.flatten(0, 1).cpu()
    labels = np.arange(20).repeat(rows.shape[1])
    # EasyFSL is handed the episodes that `evaluate` draws, and so is spared its own sampling.
    draws = evaluate(features, labels, "prototypes", keep_draws=True, **OPTIONS).draws(SHOTS)
    episodes = [np.hstack([draw.support, draw.queries]).ravel().tolist() for draw in draws]
    return features, labels, episodes, setting.device


def ours(features, labels, _episodes, device, backend):
    results = evaluate(features, labels, "prototypes", device=device, **OPTIONS)
    return torch.tensor(results.accuracy("prototypes", SHOTS).mean / 100)


def easyfsl(features, labels, episodes, device):
    pytest.importorskip("easyfsl")
    from easyfsl import datasets, methods, samplers, utils

    # Its constructor fails on current torch.
    sampler = samplers.TaskSampler.__new__(samplers.TaskSampler)
    sampler.n_way = WAYS
    sampler.n_shot = SHOTS
    sampler.n_query = QUERIES
    data = datasets.FeaturesDataset(labels.tolist(), features, [])
    loader = DataLoader(data, batch_sampler=episodes, collate_fn=sampler.episodic_collate_fn)
    return torch.tensor(utils.evaluate(methods.PrototypicalNetworks(), loader, device, use_tqdm=False))


@each_way([Case("N-way evaluation", "1000 episodes, 5-way 5-shot", inputs, Plain(ours), {"EasyFSL": Plain(easyfsl)})])
def test_episodes(measure):
    measure(tolerance=2e-5)  # One query in 75,000 may be a tie to rounding.
