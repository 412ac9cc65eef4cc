"""Surveys deep images before they are embedded, so that they can share one white level."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from lowshot.errors import InputError
from lowshot.images.cache import BrightnessCache, digest
from lowshot.images.decoding import deep_values, read_if_file
from lowshot.images.pixel_values import Brightness, choose_white_level, clips_badly, measure_brightness
from lowshot.images.workers import attempt_each
from lowshot.io.image_sets import ImageSet
from lowshot.runtime.progress import progress


def _measure_each(sources: Sequence[Any], verbose: bool) -> list[Brightness | InputError]:
    """Returns each image's brightness, or why it cannot be read. A file that was measured before is not decoded."""
    measured_files: dict[bytes, Brightness] = {}

    def measure(source: Any) -> Brightness:
        data = read_if_file(source)
        if not isinstance(data, bytes):
            return measure_brightness(deep_values(data))
        key = digest(data)
        brightness = cache.get(key)
        if brightness is None:
            brightness = measured_files[key] = measure_brightness(deep_values(data))
        return brightness

    steps = progress(range(len(sources)), "Measuring brightness", verbose)
    with closing(BrightnessCache()) as cache:
        with closing(attempt_each(measure, sources)) as results:
            measured = [result for _, result in zip(steps, results, strict=True)]
        cache.put(measured_files)
    return measured


def survey(
    images: ImageSet, places: Sequence[int], white_level: float | None, verbose: bool
) -> tuple[float | None, dict[int, str]]:
    """Settles the white level of some deep images, and finds those that cannot be embedded at it.

    Args:
        images: all the images.
        places: those of the deep ones.
        white_level: the level, or None to choose it.
        verbose: whether to show progress.

    Returns:
        The level, which is None if no image needs one; and why an image is refused, by its place.
    """
    results = _measure_each([images.sources[place] for place in places], verbose)
    if white_level is None:
        white_level = choose_white_level([result for result in results if isinstance(result, Brightness)])
    refused = {}
    for place, result in zip(places, results, strict=True):
        if isinstance(result, InputError):
            refused[place] = str(result)
        elif white_level is not None and clips_badly(result, white_level):
            refused[place] = (
                f"would be clipped, since its values reach {result.peak:.10g} and the white level is "
                f"{white_level:.10g}; fit with a higher --white-level"
            )
    return white_level, refused
