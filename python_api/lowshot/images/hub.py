"""Fetches a model's files from the Hugging Face hub, or from the hub's cache on this machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lowshot.errors import InputError, images_extra

with images_extra():
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

_ANSWER_SECONDS = 10


class HubFile(NamedTuple):
    """A file on this machine, and the commit of the repository that it is from."""

    path: Path
    revision: str


def _with_revision(path: str, name: str) -> HubFile:
    """Reads a cached file's revision from its path, which ends in snapshots/COMMIT/NAME."""
    return HubFile(Path(path), Path(path).parents[name.count("/")].name)


def fetch(repository: str, names: Sequence[str], revision: str | None = None) -> HubFile:
    """Finds one of a repository's files. A copy in the cache is used without asking the hub.

    Args:
        repository: such as "timm/resnet18.a1_in1k".
        names: the files that would do, best first.
        revision: a commit, branch or tag; by default the main branch.

    Returns:
        The first of them that is in the cache, or else the first that the hub has.

    Raises:
        InputError: if there is none, or the hub does not answer.
    """
    for name in names:
        path = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(path, str):
            return _with_revision(path, name)
    for name in names:
        try:
            # This asks once, whereas a download with no network tries again for a minute.
            get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), timeout=_ANSWER_SECONDS)
            return _with_revision(hf_hub_download(repository, name, revision=revision), name)
        except RevisionNotFoundError as error:
            raise InputError(f"the hub has no revision {revision} of {repository}") from error
        except RepositoryNotFoundError as error:
            raise InputError(f"the hub has no repository {repository}, or it needs you to log in") from error
        except Exception as error:  # The client's HTTP library, and so the type of error, depends on its version.
            # The client also reports a lost connection as a missing entry, but then as a FileNotFoundError too.
            if isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError):
                continue
            raise InputError(
                f"could not download {repository} ({first_line(error)}); it needs the network once, or else give a file"
            ) from error
    raise InputError(f"the hub's {repository} has no {' or '.join(names)}")


def first_line(error: Exception) -> str:
    """Returns the start of a library's message, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:150] or type(error).__name__
