"""An engine whose model is a hash of the tokens that it reads back from its pages."""

import time
import zlib
from collections import defaultdict

from sapwood import SamplingParams
from sapwood.core.batch import SampledToken
from sapwood.core.options import EngineOptions
from sapwood.core.outputs import Update
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.outputs.tracker import RequestTracker
from sapwood.engine.startup.loading import load, make_core
from sapwood.text.tokenizer import NoTokenizer


def next_token(tokens):
    return zlib.crc32(repr(list(tokens)).encode()) % 3


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeExecutor:
    """A slot holds its token's whole history, so a page from the wrong sequence is caught."""

    page_tokens = 4

    def __init__(self, num_pages, step_tokens, runs_ahead):
        self.num_pages, self.step_tokens, self.runs_ahead = num_pages, step_tokens, runs_ahead
        self.sampled = []
        self.pages = defaultdict(dict)
        self.batches = []

    def copy_page(self, source, target):
        self.pages[target] = dict(self.pages[source])

    def launch(self, batch):
        self.batches.append([len(chunk.token_ids) for chunk in batch])
        results = []
        for chunk in batch:
            slots = [
                (self.pages[chunk.page_ids[i // self.page_tokens]], i % self.page_tokens)
                for i in range(chunk.start + len(chunk.token_ids))
            ]
            stored = [page[slot] for page, slot in slots[: chunk.start]]
            new = [x if x >= 0 else self.sampled[-1 - x].token_id for x in chunk.token_ids]
            assert self.runs_ahead or new == chunk.token_ids
            tokens = (*(history[-1] for history in stored), *new)
            assert stored == [tokens[: i + 1] for i in range(chunk.start)]
            for i, (page, slot) in enumerate(slots[chunk.start :], chunk.start):
                page[slot] = tokens[: i + 1]
            for end, sample_spec in enumerate(chunk.samples, len(tokens) - len(chunk.samples) + 1):
                token = (
                    sample_spec.given_token
                    if sample_spec.given_token >= 0
                    else next_token(tokens[:end])
                )
                results.append(SampledToken(token, -float(end), 1, []))
        self.sampled = results
        return lambda: results

    def check(self):
        pass

    def close(self):
        pass


class Driver:
    """Steps an engine by hand, auditing its pages as it goes."""

    def __init__(self, input_processor, core, max_in_engine=1 << 30):
        self.input_processor, self.core, self.scheduler = input_processor, core, core.scheduler
        self.outputs = {}  # By sequence.
        self.finished = []  # The sequences, in the order that they ended.
        self.messages = []
        self.tracker = RequestTracker(self.messages.append, max_in_engine)

    def add(self, prompt, params=None, **options):
        """Returns the first choice's sequence."""
        if not isinstance(params, SamplingParams):
            params = SamplingParams(max_tokens=params or 1)
        specs = self.input_processor.add(group := RequestGroup(), prompt, params, **options)

        def listen(update):
            self.outputs[sequences[update.index]].extend(update)
            self.finished += [sequences[update.index]] if update.finish_reason else []

        self.tracker.submit(group, listen)
        self.exchange()
        sequences = [self.core.sequences[spec.request_id] for spec in specs]
        self.outputs |= {sequence: Update(0) for sequence in sequences}
        return sequences[0]

    def abort(self, sequence):
        self.core.abort(sequence)
        self.exchange()

    def exchange(self):
        """Passes outputs and messages, as `Engine` does between steps."""
        self.tracker.deliver(self.core.take_outputs())
        while self.messages:
            self.core.handle(self.messages.pop(0))
            self.tracker.deliver(self.core.take_outputs())

    def step(self):
        if self.core.has_work and not self.core.step():
            time.sleep(0.002)
        self.exchange()
        self.scheduler.audit()

    def finish(self):
        for _ in range(10_000):
            if not self.core.has_work:
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run(self, *arguments, **options):
        request = self.add(*arguments, **options)
        self.finish()
        return self.outputs[request]


def fake_engine(num_pages=64, max_num_batched_tokens=512, runs_ahead=False, **options):
    executor = FakeExecutor(num_pages, max_num_batched_tokens, runs_ahead)
    input_processor = InputProcessor(
        NoTokenizer(),
        vocab_size=1000,
        max_model_len=num_pages * executor.page_tokens,
        end_ids=frozenset(),
        defaults={},
    )
    return Driver(input_processor, make_core(executor, EngineOptions("fake", **options)))


def real_engine(model, *, always_drafts=False, **options):
    options = {"device": "cpu", "kv_cache_memory_bytes": "16M", **options}
    driver = Driver(*load(EngineOptions(str(model), **options)))
    if always_drafts:
        draft_always(driver.core.draft_policy)
    return driver


def draft_always(draft_policy):
    """Whatever it costs, so that a test does not depend on the clock."""
    draft_policy._price = lambda *_: -1
    draft_policy._worth_asking = lambda drafts, *_: drafts
