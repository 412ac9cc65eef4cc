"""Compares where two sets of features came from. Nothing here needs Pillow or timm."""

from typing import Any

from lowshot.errors import InputError


def deciding_facts(origin: dict[str, Any]) -> dict[str, Any]:
    """The parts of an origin that decide an image's features.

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
