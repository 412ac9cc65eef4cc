"""Tells image files by their names."""

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".heic",
    ".heif",
    ".hif",
)


def is_image_name(name: object) -> bool:
    """Whether a name or path has an image's ending, in any letter case."""
    return str(name).strip().lower().endswith(IMAGE_SUFFIXES)
