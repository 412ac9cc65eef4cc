"""Embeds images as a pipeline: some threads read, hash and decode, while others run the network."""

import math
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lowshot.errors import InputError
from lowshot.images.backbone import Backbone
from lowshot.images.cache import FeatureCache, digest
from lowshot.images.decoding import content, decode
from lowshot.images.inference import Inference, batch_size, choose_precision
from lowshot.images.workers import attempt_each, torch_pool
from lowshot.io.dataset import DIGEST_BYTES
from lowshot.io.image_sets import ImageSet
from lowshot.runtime.progress import progress

# On a GPU, one thread stacks and sends a batch while another waits for the last.
_GPU_WORKERS = 2
# Each worker has a batch in hand and another ready.
_BATCHES_FOR_EACH_WORKER = 2
_MIN_IMAGES_FOR_PROGRESS = 256


class Embedded(NamedTuple):
    """The features of the readable images, in their order."""

    features: np.ndarray  # float32 [readable, D]
    unreadable: dict[int, str]  # the reason, by the image's index
    computed: int  # how many different images were not in the cache
    digests: np.ndarray  # uint8 [readable, 32]


class _Image(NamedTuple):
    """An image that has been read. It has either features from the cache, or pixels."""

    digest: bytes
    features: np.ndarray | None = None
    pixels: np.ndarray | None = None


class _Pipeline:
    """Takes images in order, sends those that need it to the network in batches, and gathers the features."""

    def __init__(self, count: int, backbone: Backbone, device: torch.device) -> None:
        self.count = count
        self.backbone = backbone
        self.device = device
        self.precision = choose_precision(backbone, device)
        self.batch_size = batch_size(backbone.preprocessing, device)
        useful_workers = _GPU_WORKERS if device.type == "cuda" else math.ceil(count / self.batch_size)
        workers = min(torch.get_num_threads(), useful_workers)
        self.max_running = _BATCHES_FOR_EACH_WORKER * workers
        self.pool = torch_pool(workers)
        self.cache = FeatureCache(backbone.origin, self.precision)

        self.rows: dict[bytes, int] = {}  # by digest, so that copies of an image share a row
        self.features: np.ndarray | None = None  # made once its width is known
        self.batch: dict[bytes, np.ndarray] = {}
        self.running: deque[tuple[list[bytes], Future[np.ndarray]]] = deque()
        self.computed = 0

    @cached_property
    def inference(self) -> Inference:
        """Made only when an image is not in the cache."""
        return Inference(self.backbone, self.device, self.precision)

    def read(self, source: Any) -> _Image:
        """This alone runs on the decoding threads."""
        data = content(source)
        key = digest(data)
        features = self.cache.get(key, data)
        if features is not None:
            return _Image(key, features=features)
        return _Image(key, pixels=decode(data, self.backbone.preprocessing))

    def add(self, image: _Image) -> None:
        if image.digest in self.rows:
            return
        self.rows[image.digest] = len(self.rows)
        if image.features is not None:
            self._store(image.digest, image.features)
        elif image.pixels is not None:
            self.batch[image.digest] = image.pixels
        if len(self.batch) == self.batch_size:
            self._submit()

    def finish(self, digests: list[bytes]) -> np.ndarray:
        """Waits for the network, and returns a row for each of `digests`."""
        if self.batch:
            self._submit()
        while self.running:
            self._collect()
        assert self.features is not None
        if len(self.rows) == len(digests):
            return self.features[: len(digests)]
        return self.features[[self.rows[key] for key in digests]]

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
        self.cache.close()

    def _submit(self) -> None:
        self.running.append((list(self.batch), self.pool.submit(self.inference, list(self.batch.values()))))
        self.batch = {}
        if len(self.running) > self.max_running:
            self._collect()

    def _collect(self) -> None:
        digests, future = self.running.popleft()
        vectors = dict(zip(digests, future.result(), strict=True))
        self.cache.put(vectors)
        self.computed += len(vectors)
        for key, vector in vectors.items():
            self._store(key, vector)

    def _store(self, key: bytes, vector: np.ndarray) -> None:
        if self.features is None:
            self.features = np.empty((self.count, len(vector)), np.float32)
        self.features[self.rows[key]] = vector


def embed_images(images: ImageSet, backbone: Backbone, device: torch.device, verbose: bool = False) -> Embedded:
    """Finds the features of each image, in the cache or by running the backbone. Each file is read once.

    Args:
        images: at least one.
        backbone: its network is built only if an image is not in the cache.
        device: where the network runs.
        verbose: whether to show progress on a long run.

    Raises:
        InputError: if no image can be read.
    """
    digests: list[bytes] = []
    unreadable: dict[int, str] = {}
    indices = progress(range(len(images)), "Embedding", verbose and len(images) >= _MIN_IMAGES_FOR_PROGRESS)
    with closing(_Pipeline(len(images), backbone, device)) as pipeline:
        max_ahead = pipeline.max_running * pipeline.batch_size
        with closing(attempt_each(pipeline.read, images.sources, max_ahead)) as results:
            for index, result in zip(indices, results, strict=True):
                if isinstance(result, InputError):
                    unreadable[index] = str(result)
                else:
                    digests.append(result.digest)
                    pipeline.add(result)
        if not digests:
            raise InputError(f"no image could be read; {images.items[0]}: {unreadable[0]}")
        features = pipeline.finish(digests)
    digest_rows = np.frombuffer(bytearray().join(digests), np.uint8).reshape(-1, DIGEST_BYTES)
    return Embedded(features, unreadable, pipeline.computed, digest_rows)
