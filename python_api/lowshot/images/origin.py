"""Compares where two sets of features came from. Nothing here needs Pillow or timm."""

from typing import Any

from lowshot.errors import InputError

PER_IMAGE = "per-image"
# A white level is a number, or PER_IMAGE. It is None until a deep image has needed one.
WhiteLevel = float | str | None


def white_level_of(origin: dict[str, Any]) -> WhiteLevel:
    """Returns the white level that features were made at. Versions that recorded none scaled each image alone."""
    return origin.get("white_level", PER_IMAGE)


def deciding_facts(origin: dict[str, Any]) -> dict[str, Any]:
    """Returns the parts of an origin that decide the features of an 8-bit image.

    The hub revision is not among them, since a new revision often has the same weights.

    Args:
        origin: a `Backbone.origin`, perhaps read from a file.

    Returns:
        Each fact, under the name that messages give it.
    """
    try:
        return {
            "backbone": origin["name"],
            **{name.replace("_", " "): value for name, value in origin["preprocessing"].items()},
            "model arguments": origin["model_args"],
            "checksum of the weights": origin["checksum"],
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError("the record of these features' origin is damaged") from error


def check_same_white_level(given: WhiteLevel, expected: WhiteLevel) -> None:
    """Refuses features that were made at another white level. Those of 8-bit images have none, and suit any."""
    if given is None or expected is None or given == expected:
        return
    # Masks and 8-bit values in a wider type get these levels also when each image is scaled alone.
    if PER_IMAGE in (given, expected) and (given in (1, 255) or expected in (1, 255)):
        return
    given_text, expected_text = (f"{level:.10g}" if isinstance(level, float) else level for level in (given, expected))
    raise InputError(
        f"these features were embedded at white level {given_text}, not {expected_text}; "
        f"embed the images again with --white-level {expected_text}"
    )


def check_same_origin(given: dict[str, Any] | None, expected: dict[str, Any] | None) -> None:
    """Refuses features that were made in another way than those they are to be compared with.

    Args:
        given: the origin of the new features, or None if it is not known.
        expected: the origin of the model's or the other file's features, or None if it is not known.

    Raises:
        InputError: if both are known and they differ. It names the first difference.
    """
    if given is None or expected is None:
        return
    given_facts = deciding_facts(given)
    expected_facts = deciding_facts(expected)
    for name in expected_facts | given_facts:
        if given_facts.get(name) != expected_facts.get(name):
            raise InputError(
                f"these features come from another backbone, or other preprocessing: their {name} is "
                f"{given_facts.get(name)}, not {expected_facts.get(name)}; embed the images again in the same way"
            )
    check_same_white_level(white_level_of(given), white_level_of(expected))
