"""Runs a backbone over images, a group at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowshot.errors import InputError
from lowshot.images.backbone import Backbone
from lowshot.images.cache import FeatureCache, digest
from lowshot.images.decoding import content, decode
from lowshot.images.networks import UnitVector
from lowshot.images.preprocessing import Preprocessing, normalised
from lowshot.io.image_sets import ImageSet
from lowshot.runtime.progress import progress

# Pixels in one pass through a network: on a CPU, few enough to stay in its cache.
_BATCH_PIXELS = {"cpu": 1 << 17, "cuda": 1 << 23}
_GROUP_PIXELS, _MOST_IN_GROUP = 1 << 23, 900


class Embedded(NamedTuple):
    features: np.ndarray  # of the readable images
    unreadable: dict[int, str]  # the reason, by place
    computed: int  # how many were not in the cache
    digests: np.ndarray  # uint8 [readable images, 32]


def attempt_each(function: Callable[[Any], Any], sources: Iterable[Any]) -> Iterator[Any]:
    """On torch's number of threads. An InputError takes the place of that source's result."""

    def attempt(source: Any) -> Any:
        try:
            return function(source)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image

    sources, workers = list(sources), torch.get_num_threads()
    # Long runs, since handing over a small image costs as much as decoding it.
    step = 1 + len(sources) // (4 * workers)
    with ThreadPoolExecutor(workers) as pool:
        for run in pool.map(
            lambda first: list(map(attempt, sources[first : first + step])), range(0, len(sources), step)
        ):
            yield from run


@torch.no_grad()
def run_network(network: nn.Module, pixels: Tensor, preprocessing: Preprocessing, device: torch.device) -> np.ndarray:
    """`network` must be in evaluation mode, so that no image affects another."""
    batches = pixels.split(max(4, _BATCH_PIXELS[device.type] // preprocessing.size**2))
    parts = []
    for batch in batches:
        inputs = normalised(batch.to(device), preprocessing)
        features = network(inputs).flatten(1)
        if preprocessing.mirror:
            features = (features + network(inputs.flip(3)).flatten(1)) / 2
            if isinstance(network, nn.Sequential) and isinstance(network[-1], UnitVector):
                features = nn.functional.normalize(features)
        parts.append(features)
    return torch.cat(parts).numpy(force=True)


def embed_images(images: ImageSet, backbone: Backbone, device: torch.device, verbose: bool = False) -> Embedded:
    preprocessing, features, filled, unreadable, computed = (
        backbone.preprocessing,
        np.empty((0, 0), np.float32),
        0,
        {},
        0,
    )
    digests = bytearray()
    step = min(_MOST_IN_GROUP, _GROUP_PIXELS // preprocessing.size**2)

    def read(place: int) -> tuple[bytes, np.ndarray]:
        data = content(images.sources[place])
        return digest(data), decode(data, preprocessing)

    with closing(FeatureCache(backbone.identity)) as cache:
        for group in progress(range(-(-len(images) // step)), "Embedding", verbose and len(images) > step):
            places = range(group * step, min(len(images), (group + 1) * step))
            keys = dict(
                zip(places, attempt_each(lambda place: digest(content(images.sources[place])), places), strict=True)
            )
            vectors = cache.get([key for key in keys.values() if isinstance(key, bytes)])
            missing = [place for place, key in keys.items() if key not in vectors]
            decoded = {}
            for place, result in zip(missing, attempt_each(read, missing), strict=True):
                if isinstance(result, InputError):
                    unreadable[place] = str(result)
                else:
                    keys[place], decoded[result[0]] = result  # the file may have changed since it was first read
            if decoded:
                network = backbone.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
                found = run_network(network, torch.from_numpy(np.stack(list(decoded.values()))), preprocessing, device)
                cache.put(new := dict(zip(decoded, found, strict=True)))
                vectors, computed = vectors | new, computed + len(new)
            for vector in (vectors[keys[place]] for place in places if place not in unreadable):
                features = features if filled else np.empty((len(images), len(vector)), np.float32)
                features[filled], filled = vector, filled + 1
            digests += b"".join(keys[place] for place in places if place not in unreadable)
    if not filled:
        raise InputError(f"no image could be read; {images.items[0]}: {unreadable[0]}")
    return Embedded(features[:filled], unreadable, computed, np.frombuffer(digests, np.uint8).reshape(-1, 32))
