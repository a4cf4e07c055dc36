"""Turns a model's name into a local folder or GGUF file, downloading only what is needed."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from sapwood.core.errors import LoadError, first_line
from sapwood.weights import pytorch, safetensors
from sapwood.weights.files import read_json
from sapwood.weights.gguf import split_names
from sapwood.weights.mmproj import rank_mmproj
from sapwood.weights.modules import module_files
from sapwood.weights.remote import RemoteModel, read_remote_folder, read_remote_gguf

logger = logging.getLogger(__name__)

T = TypeVar("T")

VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model")  # A tokenizer needs one of them.
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    MODELOPT_CONFIG,
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    safetensors.INDEX_NAME,
    *("preprocessor_config.json", "processor_config.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # The first is preferred.
HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?")
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Vision towers, draft heads, and an importance matrix, which unlike a model has no quantisation.
NOT_THE_MODEL = re.compile(r"mmproj|eagle3-|(^|/)(mtp|dflash|dspark)-|^(?!.*q\d_).*imatrix", re.I)

_may_download: ContextVar[bool] = ContextVar("may_download", default=True)
may_download = _may_download.get


@contextmanager
def without_downloads() -> Iterator[None]:
    """Within it, this thread finds a hub id in the cache or not at all."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def locate(
    name: str,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    weights: bool = True,
    prefers_gguf: bool = False,
    mmproj: bool = False,
) -> Path:
    """`name` is a path, `owner/repo` or `owner/repo:TAG`. Without `weights`, they may be absent.

    With `mmproj`, a GGUF model is downloaded with its vision tower, if its repository has one.
    """
    if path := _local_path(name, weights=weights, prefers_gguf=prefers_gguf):
        return path
    repository = Repository(name, revision, cache_dir, weights)
    return repository.cached() or repository.or_cached(lambda: repository.download(mmproj))


def preview(
    name: str, *, revision: str | None, cache_dir: str | None, mmproj: bool
) -> RemoteModel | None:
    """Reads a hub model's small files and its headers. None if its weights are here already."""
    if _local_path(name, weights=True, prefers_gguf=False):
        return None
    repository = Repository(name, revision, cache_dir, weights=True)
    if repository.cached():
        return None
    found = repository.or_cached(lambda: repository.preview(mmproj))
    return found if isinstance(found, RemoteModel) else None


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def _local_path(name: str, *, weights: bool, prefers_gguf: bool) -> Path | None:
    path = Path(name).expanduser()
    if name and path.is_dir():
        names = [file.name for file in path.iterdir()]
        suffices = has_weights(names) or (not weights and has_vocabulary(path))
        if (prefers_gguf or not suffices) and (chosen := choose_gguf(name, names, None)):
            return path / chosen
        if {*SMALL_FILES, ADAPTER_CONFIG, *ADAPTER_WEIGHTS}.isdisjoint(names):
            raise LoadError(f"{name} holds neither a config.json nor a GGUF file")
    return path if name and path.exists() else None


def choose_gguf(where: str, names: Sequence[str], tag: str | None) -> str | None:
    """Picks a file as llama.cpp's -hf does."""
    models = gguf_models(names)
    if tag is not None:
        if found := with_tag(models, tag):
            return found
        raise LoadError(
            f"{where} has no GGUF file for {tag}; it has: {', '.join(models) or 'none'}"
        )
    choices = [with_tag(models, default) for default in DEFAULT_TAGS] + models
    return next(filter(None, choices), None)


def has_weights(names: Sequence[str]) -> bool:
    """Whether there are weights besides GGUF, which often has its source's index beside it."""
    return any(x.endswith(".safetensors") or x in (pytorch.NAME, *ADAPTER_WEIGHTS) for x in names)


def _has_safetensors(names: Sequence[str]) -> bool:
    """Whether a repository has a whole model's safetensors, and not only an index or a part."""
    is_named = not {safetensors.SINGLE_NAME, safetensors.INDEX_NAME}.isdisjoint(names)
    return is_named and any(re.fullmatch(r"[^/]*\.safetensors", name) for name in names)


def gguf_models(names: Sequence[str]) -> list[str]:
    """A file with MTP inside its name comes last: it may be a whole model, or its head alone."""
    models = (name for name in names if name.endswith(".gguf") and not NOT_THE_MODEL.search(name))
    return sorted(models, key=lambda name: ("mtp-" in name.lower(), name))


def with_tag(names: Sequence[str], tag: str) -> str | None:
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return next(filter(pattern.search, names), None)


def names_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*")]


def is_whole(folder: Path, *, weights: bool = True) -> bool:
    """Whether a folder has every file that its model or adapter needs."""
    if (folder / ADAPTER_CONFIG).exists():
        return any((folder / name).exists() for name in ADAPTER_WEIGHTS)
    needed = safetensors.shard_names(folder) if weights else []
    needed += module_files(folder, names_in(folder), weights=weights)
    return all((folder / name).exists() for name in ("config.json", *needed))


def cache_root(cache_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(cache_dir or HF_HUB_CACHE).expanduser()


def is_network_error(error: Exception) -> bool:
    """Goes by name, since versions of the hub's client use different HTTP libraries."""
    return "TransportError" in (kind.__name__ for kind in type(error).__mro__)


def _whole_gguf(folder: Path, name: str | None) -> Path | None:
    """A GGUF file's path, if all of its parts are in the folder."""
    return folder / name if name and all((folder / x).exists() for x in split_names(name)) else None


def _may_lack_files(folder: Path) -> bool:
    """Another program may have downloaded only some of what this kind of model comes with."""
    config, usual = read_json(folder / "config.json"), ["tokenizer_config.json"]
    usual += ["preprocessor_config.json"] if "vision_config" in config else []
    if re.search(r"(?<!Head)Model'|MaskedLM", str(config.get("architectures"))):
        usual.append("modules.json")
    return not (has_vocabulary(folder) and all((folder / name).exists() for name in usual))


class Repository:
    """One model on the Hugging Face hub, and its files in the local cache."""

    def __init__(self, name: str, revision: str | None, cache: str | None, weights: bool) -> None:
        if not (match := HUB_NAME.fullmatch(name)) or name.endswith(".gguf"):
            raise LoadError(f"{name!r} is not a file, a folder or a hub id")
        self.repo_id, self.tag, self.revision = match[1], match[2], revision
        self.cache_dir, self.weights = cache, weights
        self.folder = cache_root(cache) / f"models--{self.repo_id.replace('/', '--')}"
        self._listed: list[str] = []

    def cached(self) -> Path | None:
        """An earlier download if it is complete, so that a model starts without the network."""
        folder = self.snapshot()
        if folder is None:
            return None
        is_here = self.tag is None and is_whole(folder, weights=self.weights)
        if is_here and not _may_lack_files(folder):
            return folder
        # With no tag, the hub may have a better choice than whichever file is here.
        gguf = with_tag(gguf_models(names_in(folder)), self.tag or DEFAULT_TAGS[0])
        return _whole_gguf(folder, gguf)

    def any_cached(self) -> Path | None:
        """An earlier download that will do when the hub cannot be asked for a better one."""
        if self.tag is not None or (folder := self.snapshot()) is None:
            return None
        if is_whole(folder, weights=self.weights):
            return folder
        return _whole_gguf(folder, choose_gguf(self.repo_id, names_in(folder), None))

    def snapshot(self) -> Path | None:
        root, revision = self.folder, self.revision or "main"
        if (ref := root / "refs" / revision).is_file():
            revision = ref.read_text().strip()
        return folder if (folder := root / "snapshots" / revision).is_dir() else None

    def download(self, mmproj: bool) -> Path:
        names = self.list_files()
        if gguf := self.choose_gguf(names):
            if mmproj and (towers := rank_mmproj(names, gguf)):
                self.fetch(towers[:1])
            return self.fetch(split_names(gguf)) / gguf
        if ADAPTER_CONFIG in names and not _has_safetensors(names):
            return self.fetch([ADAPTER_CONFIG, *[x for x in ADAPTER_WEIGHTS if x in names][:1]])
        # Weights come last, so that their presence marks a complete download.
        folder = self.fetch_all_but_weights(names)
        return self.fetch(safetensors.shard_names(folder, names)) if self.weights else folder

    def preview(self, mmproj: bool) -> RemoteModel | Path:
        """Like `download`, but leaves weights on the hub unless they are here already."""
        names = self.list_files()
        if gguf := self.choose_gguf(names):
            here = _whole_gguf(folder, gguf) if (folder := self.snapshot()) else None
            parts = self.require(split_names(gguf), names)
            tower = next(iter(rank_mmproj(names, gguf)), None) if mmproj else None
            return here or read_remote_gguf(self.repo_id, parts, tower, self.revision)
        if ADAPTER_CONFIG in names and not _has_safetensors(names):
            raise LoadError(f"{self.repo_id} is a LoRA adapter: name it with --lora-modules")
        folder = self.fetch_all_but_weights(names)
        shards = self.require(safetensors.shard_names(folder, names), names)
        if all((folder / name).exists() for name in shards):
            return folder
        if shards == [pytorch.NAME]:
            logger.warning("downloading %s, which has no header to read alone", pytorch.NAME)
            return self.fetch(shards)
        return read_remote_folder(self.repo_id, shards, self.revision, folder)

    def require(self, needed: list[str], names: Sequence[str]) -> list[str]:
        if missing := set(needed) - set(names):
            raise LoadError(f"{self.repo_id} lacks {min(missing):.200}")
        return needed

    def choose_gguf(self, names: Sequence[str]) -> str | None:
        wants_gguf = self.tag is not None or not _has_safetensors(names)
        return choose_gguf(self.repo_id, names, self.tag) if wants_gguf else None

    def fetch_all_but_weights(self, names: Sequence[str]) -> Path:
        """The modules after an embedder's pooling are small, and come with their weights."""
        if self.weights and not _has_safetensors(names) and pytorch.NAME not in names:
            raise LoadError(f"{self.repo_id} has neither safetensors nor GGUF weights")
        folder = self.fetch(SMALL_FILES)
        more = module_files(folder, names, weights=self.weights)
        return self.fetch(more) if more else folder

    def or_cached(self, ask_hub: Callable[[], T], *, uses_cache: bool = True) -> T | Path:
        """Falls back on an earlier download if the hub fails, and otherwise says what is wrong."""
        from huggingface_hub import constants, errors

        if not may_download():
            if found := self.any_cached():
                return found
            name = self.repo_id + (f":{self.tag}" if self.tag else "")
            raise LoadError(f"{name} is not a path, and has not been downloaded by `sapwood pull`")
        try:
            return ask_hub()
        except errors.GatedRepoError:
            problem = "it is gated: accept its terms on the hub, and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            problem = "no such path or hub repository (a private one needs HF_TOKEN)"
        except errors.RevisionNotFoundError:
            problem = f"it has no revision {self.revision}"
        except LoadError:
            raise
        except Exception as error:  # The HTTP client's errors share no base class with the hub's.
            if uses_cache and (found := self.any_cached()):
                return found
            problem, lacking = first_line(error), ", and the cache has no whole copy" * uses_cache
            if isinstance(error, errors.OfflineModeIsEnabled):
                problem = f"HF_HUB_OFFLINE is set{lacking}"
            elif is_network_error(error):
                problem = f"{constants.ENDPOINT} cannot be reached ({problem}){lacking}"
        raise LoadError(f"cannot download {self.repo_id}: {problem}")

    def list_files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        self._listed = list_repo_files(self.repo_id, revision=self.revision)
        return self._listed

    def fetch(self, names: Sequence[str]) -> Path:
        """Goes file by file, since some mirrors list a branch's files but not a commit's."""
        for name in (x for x in names if x in self._listed):
            self.fetch_file(name)
        if (folder := self.snapshot()) is None:
            raise LoadError(f"{self.repo_id} has no config.json")
        return folder

    def fetch_file(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        hf_hub_download(self.repo_id, name, revision=self.revision, cache_dir=self.cache_dir)
