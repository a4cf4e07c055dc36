"""The models that one launch line names: a generator, an embedder and a reranker, or some."""

import logging
from contextlib import ExitStack

from sapwood.backends.choice import OFFLOAD_OPTIONS, Backend
from sapwood.core.errors import LoadError, RequestError
from sapwood.core.options import EngineOptions
from sapwood.engine.encoders.encoder import Encoder
from sapwood.engine.encoders.loading import EncoderParts, is_encoder, read_encoder
from sapwood.engine.engine import Engine
from sapwood.engine.startup.checkpoints import Opened, open_checkpoint
from sapwood.engine.startup.loading import start_engine

logger = logging.getLogger(__name__)

GENERATOR_OPTIONS = (
    *("lora_modules", "lora_dir", "enable_lora", "speculates", "cache_storage"),
    "enable_hierarchical_cache",
)


class LoadedModels:
    """Loads and holds a main model and any encoders beside it, on one backend."""

    def __init__(
        self, options: EngineOptions, opened: Opened | None = None, backend: Backend | None = None
    ) -> None:
        self.generator: Engine | None = None
        self.encoders: dict[str, Encoder] = {}  # By what each was loaded from.
        opened, backend = opened or open_checkpoint(options), backend or Backend(options)
        self.options = backend.options  # With each auto decided.
        generates = not is_encoder(opened, options)
        with ExitStack() as stack:
            self._stack = stack
            for name, reranks in ((options.embedding_model, False), (options.rerank_model, True)):
                if name:
                    own = EngineOptions(name, download_dir=options.download_dir)
                    self._add(
                        name, read_encoder(open_checkpoint(own), own, reranks=reranks), backend
                    )
            if generates:
                self.generator = start_engine(options, opened, backend)
                stack.callback(self.generator.close)
            else:
                _refuse_generator_options(self.options)
                self._add(options.model, read_encoder(opened, options), backend)
            main = self.engine.input_processor if generates else self.encoders[options.model]
            self.tokenizer, self.vocab_size = main.tokenizer, main.vocab_size
            self.max_tokens = main.max_tokens if isinstance(main, Encoder) else main.max_model_len
            self.close = stack.pop_all().close

    @property
    def engine(self) -> Engine:
        if self.generator is None:
            raise RequestError("this model only embeds or reranks; it cannot generate", "model")
        return self.generator

    @property
    def sees(self) -> bool:
        return self.generator is not None and self.generator.input_processor.vision is not None

    def encoder(self, name: str | None, *, scores: bool) -> tuple[str, Encoder]:
        """The named encoder, or else the best for the job. An embedder can score too."""
        fit = {k: x for k, x in self.encoders.items() if scores or not x.is_reranker}
        if name in self.encoders and name not in fit:
            raise RequestError(f"{name} is a reranker, and gives no embeddings", "model")
        if not fit:
            job, flag = ("rerank", "--rerank-model") if scores else ("embed", "--embedding-model")
            advice = f"name one that can, or serve one beside it with {flag}"
            raise RequestError(f"this model cannot {job}: {advice}", "model")
        name = name if name and name in fit else max(fit, key=lambda x: fit[x].is_reranker)
        return name, fit[name]

    def _add(self, name: str, parts: EncoderParts, backend: Backend) -> None:
        self.encoders[name] = Encoder(parts, backend, truncates=self.options.auto_truncate)
        self._stack.callback(self.encoders[name].close)


def _refuse_generator_options(options: EngineOptions) -> None:
    names = [name for name in GENERATOR_OPTIONS if getattr(options, name)]
    names += [
        x for x in ("tensor_parallel_size", "pipeline_parallel_size") if getattr(options, x) > 1
    ]
    if names:
        flag = names[0].replace("speculates", "speculative-config").replace("_", "-")
        raise LoadError(f"--{flag} applies only to a model that generates")
    if options.device == "cuda" and any(getattr(options, x) for x in OFFLOAD_OPTIONS):
        logger.warning("-ngl and --n-cpu-moe have no effect: an encoder is whole on the card")
