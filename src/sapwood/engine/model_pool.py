"""All the models that one process serves: a generator, an embedder and a reranker, or some."""

from contextlib import ExitStack
from pathlib import Path

from sapwood.backends.choice import Backend
from sapwood.core.errors import LoadError, RequestError
from sapwood.core.options import EngineOptions
from sapwood.engine.encoders.encoder import Encoder
from sapwood.engine.encoders.pooling import declares_embedder, read_pooling_config
from sapwood.engine.engine import Engine
from sapwood.engine.startup.checkpoints import Opened, cut_context, open_checkpoint, open_tokenizer
from sapwood.engine.startup.loading import load
from sapwood.models.causal_lm import is_bidirectional
from sapwood.models.config import Config
from sapwood.models.registry import architectures, build_model

GENERATOR_OPTIONS = (
    *("lora_modules", "lora_dir", "enable_lora", "speculates", "cache_storage"),
    "enable_hierarchical_cache",
)


class ModelPool:
    """Loads and holds a process's generator, embedder and reranker, on one backend."""

    def __init__(self, options: EngineOptions) -> None:
        self.generator: Engine | None = None
        self.encoders: dict[str, Encoder] = {}  # By what each was loaded from.
        opened, backend = open_checkpoint(options), Backend(options)
        self.options = backend.options  # With each auto decided.
        generates = not is_encoder(opened, options)
        with ExitStack() as stack:
            self._stack = stack
            for name, reranks in ((options.embedding_model, False), (options.rerank_model, True)):
                if name:
                    own = EngineOptions(name, download_dir=options.download_dir)
                    if self._add(open_checkpoint(own), own, backend).is_reranker != reranks:
                        raise LoadError(
                            f"{name} is not {'a cross-encoder' if reranks else 'an embedder'}"
                        )
            if generates:
                self.generator = Engine(*load(options, opened, backend))
                stack.callback(self.generator.close)
            else:
                _refuse_generator_options(options)
                self._add(opened, options, backend)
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
            flag = "--rerank-model" if scores else "--embedding-model"
            raise RequestError(f"no model here can do that: add one with {flag}", "model")
        name = name if name and name in fit else max(fit, key=lambda x: fit[x].is_reranker)
        return name, fit[name]

    def _add(self, opened: Opened, options: EngineOptions, backend: Backend) -> Encoder:
        source, checkpoint = opened
        checkpoint.config["is_embedder"] = True
        scores = "ForSequenceClassification" in str(checkpoint.config.get("architectures"))
        kind = architectures().get(str(checkpoint.config.get("model_type")))
        if kind and not (kind.can_rerank if scores else kind.can_embed):
            job = "rerank" if scores else "embed"
            raise LoadError(f"a model of type {checkpoint.config['model_type']} cannot {job}")
        model = build_model(checkpoint)
        folder = source if isinstance(source, Path) else None
        pooling = read_pooling_config(
            folder, model.config, is_causal=not type(model).is_encoder, scores=scores
        )
        limit = cut_context(options.max_model_len, model.context_length)
        encoder = Encoder(model, open_tokenizer(source, options), pooling, backend, limit)
        self._stack.callback(encoder.close)
        self.encoders[options.model] = encoder
        return encoder


def is_encoder(opened: Opened, options: EngineOptions) -> bool:
    source, checkpoint = opened
    kind = architectures().get(str(checkpoint.config.get("model_type")))
    if kind and kind.is_encoder:
        if options.runner == "generate":
            raise LoadError("--runner is generate, and this model is an encoder")
        return True
    if options.runner != "auto" or options.is_embedding:
        return options.runner != "generate"
    config = Config(checkpoint.config)
    if is_bidirectional(config) or (config.get("is_gguf") and config.get("pooling")):
        return True
    return isinstance(source, Path) and declares_embedder(source)


def _refuse_generator_options(options: EngineOptions) -> None:
    names = [name for name in GENERATOR_OPTIONS if getattr(options, name)]
    names += ["tensor_parallel_size"] * (options.tensor_parallel_size > 1)
    if names:
        flag = names[0].replace("speculates", "speculative-config").replace("_", "-")
        raise LoadError(f"--{flag} applies only to a model that generates")
