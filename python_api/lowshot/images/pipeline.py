"""Embeds images as a pipeline: some threads read, hash and decode, while others run the network."""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lowshot.errors import InputError
from lowshot.images.backbone import Backbone
from lowshot.images.cache import FeatureCache, digest
from lowshot.images.decoding import content, decode, is_deep, read_if_file
from lowshot.images.deep_images import survey
from lowshot.images.inference import Inference, batch_size, choose_precision
from lowshot.images.origin import PER_IMAGE, WhiteLevel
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
    """The features of the readable images.

    Attributes:
        places: [n], each row's place among all the images, in rising order.
        features: float32 [n, D].
        digests: uint8 [n, 32].
        unreadable: why an image has no row, by its place.
        computed: how many different images were not in the cache.
    """

    places: np.ndarray
    features: np.ndarray
    digests: np.ndarray
    unreadable: dict[int, str]
    computed: int


class _Image(NamedTuple):
    """An image that has been read. It has either features from the cache, or pixels."""

    digest: bytes
    features: np.ndarray | None = None
    pixels: np.ndarray | None = None


class _Pipeline:
    """Takes images in order, sends those that need it to the network in batches, and gathers the features.

    Args:
        count: how many images it will be given, at least one.
        backbone: its network is built only if an image is not in the cache.
        device: where the network runs.
        white_level: the level of deep images. With PER_IMAGE each has its own, and with None they are set aside.
    """

    def __init__(self, count: int, backbone: Backbone, device: torch.device, white_level: WhiteLevel) -> None:
        self.count = count
        self.backbone = backbone
        self.device = device
        self.sets_deep_aside = white_level is None
        self.shared_level = None if isinstance(white_level, str) else white_level
        self.precision = choose_precision(backbone, device)
        self.batch_size = batch_size(backbone.preprocessing, device)
        useful_workers = _GPU_WORKERS if device.type == "cuda" else math.ceil(count / self.batch_size)
        workers = min(torch.get_num_threads(), useful_workers)
        self.max_running = _BATCHES_FOR_EACH_WORKER * workers
        self.pool = torch_pool(workers)
        self.cache = FeatureCache(backbone.origin, self.precision, self.shared_level)

        # Rows are found by digest, so that copies of an image share one.
        self.rows: dict[bytes, int] = {}
        # The first features that arrive give this array its width.
        self.features: np.ndarray | None = None
        self.batch: dict[bytes, np.ndarray] = {}
        self.running: deque[tuple[list[bytes], Future[np.ndarray]]] = deque()
        self.computed = 0

    @cached_property
    def inference(self) -> Inference:
        """The network, which is made ready only when an image is not in the cache."""
        return Inference(self.backbone, self.device, self.precision)

    def read(self, source: Any) -> _Image | None:
        """Returns an image's features or pixels, or None if it is set aside. Only this runs on the decoding threads."""
        image = read_if_file(source)
        if self.sets_deep_aside and is_deep(image):
            return None
        data = content(image, self.shared_level)
        key = digest(data)
        features = self.cache.get(key, data)
        if features is not None:
            return _Image(key, features=features)
        return _Image(key, pixels=decode(data, self.backbone.preprocessing, self.shared_level))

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
        if self.features is None:
            return np.empty((0, 0), np.float32)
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


def _embed_at(
    images: ImageSet, places: Sequence[int], pipeline: _Pipeline, verbose: bool
) -> tuple[Embedded, list[int]]:
    """Runs the images at `places` through a pipeline. Returns their features, and the places that it set aside."""
    embedded_places: list[int] = []
    deep_places: list[int] = []
    digests: list[bytes] = []
    unreadable: dict[int, str] = {}
    steps = progress(range(len(places)), "Embedding", verbose)
    sources = [images.sources[place] for place in places]
    max_ahead = pipeline.max_running * pipeline.batch_size
    with closing(pipeline), closing(attempt_each(pipeline.read, sources, max_ahead)) as results:
        for step, result in zip(steps, results, strict=True):
            if result is None:
                deep_places.append(places[step])
            elif isinstance(result, InputError):
                unreadable[places[step]] = str(result)
            else:
                embedded_places.append(places[step])
                digests.append(result.digest)
                pipeline.add(result)
        features = pipeline.finish(digests)
    digest_rows = np.frombuffer(bytearray().join(digests), np.uint8).reshape(-1, DIGEST_BYTES)
    return Embedded(np.array(embedded_places, int), features, digest_rows, unreadable, pipeline.computed), deep_places


def _merged(first: Embedded, second: Embedded) -> Embedded:
    """Returns the rows of both, in the order of their images."""
    places = np.concatenate([first.places, second.places])
    order = places.argsort()
    # A part without rows has no width either, so it cannot be concatenated.
    features = np.concatenate([part.features for part in (first, second) if len(part.places)] or [first.features])
    digests = np.concatenate([first.digests, second.digests])
    unreadable = first.unreadable | second.unreadable
    return Embedded(places[order], features[order], digests[order], unreadable, first.computed + second.computed)


def embed_images(
    images: ImageSet, backbone: Backbone, white_level: WhiteLevel, device: torch.device, verbose: bool
) -> tuple[Embedded, WhiteLevel]:
    """Finds the features of each image, in the cache or by running the backbone.

    An 8-bit file is read once. Deep images wait until all of them have been measured, since they share a white level.

    Args:
        images: at least one.
        backbone: its network is built only if an image is not in the cache.
        white_level: a number, PER_IMAGE, or None to take it from these images.
        device: where the network runs.
        verbose: whether to show progress on a long run.

    Returns:
        The features, and the white level. That is None if none was given and no image needed one.

    Raises:
        InputError: if no image can be read.
    """
    verbose = verbose and len(images) >= _MIN_IMAGES_FOR_PROGRESS
    pipeline = _Pipeline(len(images), backbone, device, PER_IMAGE if white_level == PER_IMAGE else None)
    embedded, deep_places = _embed_at(images, range(len(images)), pipeline, verbose)
    if deep_places:
        assert not isinstance(white_level, str)
        white_level, refused = survey(images, deep_places, white_level, verbose)
        embedded.unreadable.update(refused)
        if usable := [place for place in deep_places if place not in refused]:
            # Without a level, all of them hold fractions, which any level from 255 up reads alike.
            pipeline = _Pipeline(len(usable), backbone, device, white_level or 255.0)
            embedded = _merged(embedded, _embed_at(images, usable, pipeline, verbose)[0])
    if not len(embedded.places):
        raise InputError(f"no image could be read; {images.items[0]}: {embedded.unreadable[0]}")
    return embedded._replace(unreadable=dict(sorted(embedded.unreadable.items()))), white_level
