"""Adds models to a library and removes them, by the names that users give."""

from collections.abc import Callable

from sapwood.core.errors import LoadError, RequestError
from sapwood.engine.pool.library import Library, ModelEntry, without_hub_prefix
from sapwood.weights import downloads
from sapwood.weights.downloads import Progress as Progress

# Why a model cannot be removed, by its origin.
REFUSALS = {
    "ollama": "is in Ollama's store, which is only read: use `ollama rm`",
    "folder": "is in --models-dir, which is only read",
    "config": "is named in the config file",
}


def pull_model(
    name: str,
    report: Callable[[Progress], None],
    cache_dir: str | None,
    revision: str | None = None,
) -> None:
    try:
        downloads.pull(without_hub_prefix(name), report, revision=revision, cache_dir=cache_dir)
    except LoadError as error:
        if "/" in name:
            raise
        raise LoadError(
            f"{str(error).rstrip('.')}. Pulls are from Hugging Face, as OWNER/REPO or "
            "OWNER/REPO:Q4_K_M; for one of Ollama's own models run `ollama pull`, and it is listed "
            "here too"
        ) from None


def find_removable(library: Library, name: str) -> ModelEntry:
    entry = library.find(name)
    origin = "config" if library.is_configured(entry) else entry.stored.origin
    if origin != "hub":
        raise RequestError(f"{entry.name} {REFUSALS[origin]}", "model")
    return entry


def remove_model(entry: ModelEntry) -> None:
    """Deletes a downloaded model's files. If it is loaded, its requests are not disturbed."""
    downloads.remove(entry.stored, entry.options.download_dir)
