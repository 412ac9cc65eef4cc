"""N-way evaluation against EasyFSL: `pip install --no-deps easyfsl`, beside pandas, torchvision and tqdm."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.cases import Case, Plain, each_way
from benchmarks.features import real_classes
from lowshot import evaluate
from lowshot.data.episodes import draw_episodes
from lowshot.data.split import make_split

WAYS, SHOTS, QUERIES, TASKS = 5, 5, 15, 1000


def inputs(setting):
    rows = real_classes(setting, 20, 300)
    features, labels = rows.flatten(0, 1).cpu(), np.arange(20).repeat(rows.shape[1])
    # The episodes that `evaluate` will draw. EasyFSL is handed them, and so is spared its own sampling.
    novel = make_split((features.numpy(), labels), labels[:0], SHOTS, 0).novel_rows
    places = draw_episodes(novel.counts, TASKS, WAYS, SHOTS + QUERIES, np.random.default_rng([0, SHOTS]))[1]
    return features, labels, novel.order[places].flatten(1).tolist(), setting.device


def ours(features, labels, _episodes, device, backend):
    options = {"shots": [SHOTS], "ways": WAYS, "queries": QUERIES, "tasks": TASKS, "device": device}
    results = evaluate(features, labels, ["prototypes"], base_classes=[], **options)
    return torch.tensor(results.accuracy("prototypes", SHOTS, "accuracy").mean / 100)


def easyfsl(features, labels, episodes, device):
    pytest.importorskip("easyfsl")
    from easyfsl import datasets, methods, samplers, utils

    sampler = samplers.TaskSampler.__new__(samplers.TaskSampler)  # its constructor fails on current torch
    sampler.n_way, sampler.n_shot, sampler.n_query = WAYS, SHOTS, QUERIES
    data = datasets.FeaturesDataset(labels.tolist(), features, [])
    loader = DataLoader(data, batch_sampler=episodes, collate_fn=sampler.episodic_collate_fn)
    return torch.tensor(utils.evaluate(methods.PrototypicalNetworks(), loader, device, use_tqdm=False))


@each_way([Case("N-way evaluation", "1000 episodes, 5-way 5-shot", inputs, Plain(ours), {"EasyFSL": Plain(easyfsl)})])
def test_episodes(measure):
    measure(tolerance=2e-5)  # one query in 75,000 may be a tie to rounding
