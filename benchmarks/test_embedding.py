"""Embedding folders of JPEGs, against the bare float32 backbone. The default backbone comes from the hub."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.cases import Case, Plain, each_way
from lowshot import embed
from lowshot.images.backbone import load_backbone


def jpeg_folder(count, size):
    """Smooth random pictures, which compress about as photos do. The folder lasts as long as the result."""
    folder = tempfile.TemporaryDirectory()
    width, height = size
    coarse = np.random.default_rng(0).integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
    first = Path(folder.name, "0.jpg")
    Image.fromarray(coarse).resize(size).save(first)
    # A different ending gives each copy its own hash, so that all are decoded and embedded.
    for number in range(1, count):
        Path(folder.name, f"{number}.jpg").write_bytes(first.read_bytes() + str(number).encode())
    return folder


def with_empty_cache(folder, backbone, pixels, backend):
    with mock.patch.dict(os.environ, LOWSHOT_CACHE=tempfile.mkdtemp(dir=folder.name, prefix=".")):
        assert embed(folder.name, backbone, device=str(pixels.device)).computed == len(pixels)


def bare_backbone(batch_size):
    """The network alone, on input that is already decoded and on the device."""

    @torch.no_grad()
    def run(_folder, backbone, pixels):
        network = backbone.network.to(pixels.device)
        for batch in pixels.split(batch_size):
            network(batch)

    return Plain(run)


def embedding(count, size, batch_sizes, device):
    def inputs(setting):
        backbone = load_backbone("default")
        side = backbone.preprocessing.size
        return jpeg_folder(count, size), backbone, torch.randn(count, 3, side, side, device=setting.device)

    others = {f"bare backbone, batches of {batch_size}": bare_backbone(batch_size) for batch_size in batch_sizes}
    work = f"{count} JPEGs of {size[0]} x {size[1]}"
    return Case("embed", work, inputs, Plain(with_empty_cache), others, devices=[device])


CASES = [
    embedding(32, (500, 375), batch_sizes=(8, 32), device="cpu"),
    embedding(32, (4000, 3000), batch_sizes=(8, 32), device="cpu"),
    embedding(8192, (500, 375), batch_sizes=(256,), device="cuda"),
]


@each_way(CASES)
def test_embedding(measure):
    measure(tolerance=0)
