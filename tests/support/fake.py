"""An engine whose model is a hash of the tokens that it reads back from its pages."""

import pickle
import time
import zlib
from collections import defaultdict

from sapwood import SamplingParams
from sapwood.core.batch import SampledToken
from sapwood.core.options import EngineOptions
from sapwood.core.outputs import Update
from sapwood.core.state import StateLayout
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.outputs.tracker import RequestTracker
from sapwood.engine.startup.loading import load, make_core
from sapwood.engine.startup.prefix_cache import measure_state
from sapwood.text.tokenizer import NoTokenizer


def next_token(tokens):
    return zlib.crc32(repr(list(tokens)).encode()) % 3


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeExecutor:
    """A slot holds its group and its token's whole history, and a state all that it has taken in.

    So reading a page that is another sequence's, another group's, stale or freed is caught.
    """

    page_tokens, page_bytes = 4, 2048

    def __init__(self, num_pages, step_tokens, runs_ahead, layout):
        self.num_pages, self.step_tokens, self.runs_ahead = num_pages, step_tokens, runs_ahead
        self.state_layout = layout
        self.sampled = []
        self.pages = defaultdict(dict)
        self.batches = []
        self.violations = []  # The engine would take these for one request's failure.

    def copy_page(self, source, target):
        self.pages[target] = dict(self.pages[source])

    def read_pages(self, page_ids):
        pages = [pickle.dumps(self.pages[x]).ljust(self.page_bytes) for x in page_ids]
        return lambda: [memoryview(page) for page in pages]

    def write_pages(self, page_ids, pages):
        for page_id, page in zip(page_ids, pages, strict=True):
            self.pages[page_id] = pickle.loads(page)

    def launch(self, batch):
        self.forward(batch)
        return self.sample([spec for chunk in batch for spec in chunk.samples])

    def forward(self, batch):
        try:
            self.contexts = self.run(batch)
        except (AssertionError, LookupError) as error:
            self.violations.append(error)
            raise
        self.batches.append([len(chunk.token_ids) for chunk in batch])

    def sample(self, specs):
        self.sampled = results = []
        for tokens, spec in zip(self.contexts, specs, strict=True):
            token = spec.given_token if spec.given_token >= 0 else next_token(tokens)
            results.append(SampledToken(token, -float(len(tokens)), 1, []))
        return lambda: results

    def run(self, batch):
        """Returns the tokens that each sample follows."""
        written = [x for chunk in batch for _, page_ids in chunk.state_out for x in page_ids]
        assert len(set(written)) == len(written)
        assert not set(written) & {x for chunk in batch for x in chunk.state_in}
        contexts = []
        for chunk in batch:
            earlier = self._slots(
                chunk.page_ids, chunk.start - 1, chunk.start if chunk.start else -1
            )
            new = [x if x >= 0 else self.sampled[-1 - x].token_id for x in chunk.token_ids]
            assert self.runs_ahead or new == chunk.token_ids
            tokens = (*(x for _, page, slot in earlier for x in page[slot][1]), *new)
            tables = [chunk.page_ids, *chunk.window_page_ids]
            windows = [len(tokens), *self.state_layout.windows]
            for group, (table, window) in enumerate(zip(tables, windows, strict=True)):
                for i, page, slot in self._slots(
                    table, max(0, chunk.start - window + 1), len(tokens)
                ):
                    if i >= chunk.start:
                        page.pop("state", None)
                        page[slot] = group, tokens[: i + 1]
                    assert page[slot] == (group, tokens[: i + 1])
            if self.state_layout.state_pages:
                self._recur(chunk, tokens)
            contexts += [tokens[: len(tokens) - i] for i in reversed(range(len(chunk.samples)))]
        return contexts

    def _slots(self, page_ids, start, end):
        for i in range(start, end):
            page_id = page_ids[i // self.page_tokens]
            assert 0 <= page_id < self.num_pages
            yield i, self.pages[page_id], i % self.page_tokens

    def _recur(self, chunk, tokens):
        layout = self.state_layout
        assert len(chunk.state_in) == layout.state_pages or not (chunk.state_in or chunk.start)
        for i, page_id in enumerate(chunk.state_in):
            index, folded, pending = self.pages[page_id]["state"]
            assert index == i and 0 <= chunk.num_replayed <= len(pending)
            assert folded + pending[: chunk.num_replayed] == tokens[: chunk.start]
        positions = [position for position, _ in chunk.state_out]
        assert positions == sorted(positions) and chunk.start <= positions[0]
        assert 0 <= len(tokens) - positions[-1] <= layout.max_pending
        for position, page_ids in chunk.state_out:
            assert len(page_ids) == layout.state_pages
            pending = tokens[position:] if position == positions[-1] else ()
            for i, page_id in enumerate(page_ids):
                self.pages[page_id] = {"state": (i, tokens[:position], pending)}

    def check(self):
        pass

    def close(self):
        pass


class Refuser:
    """A grammar that allows everything, and has some samples made again."""

    allowed, last_mask_s = b"", 0.0
    needs_mask = is_complete = has_retired = False

    def __init__(self, rng):
        self.refuses = lambda token_id: rng.random() < 0.3
        self.may_draft, self.follow, self.copy = lambda _: True, lambda _: [], lambda: self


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
            params = SamplingParams(max_tokens=params or 1, ignore_eos=True)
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
        if isinstance(executor := self.core.executor, FakeExecutor):
            if executor.violations:
                raise executor.violations[0]
            for page_id in executor.pages.keys() & self.scheduler.cache._pool.free_ids():
                del executor.pages[page_id]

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


def fake_engine(num_pages=64, max_num_batched_tokens=512, runs_ahead=False, layout=None, **options):
    executor = FakeExecutor(num_pages, max_num_batched_tokens, runs_ahead, layout or StateLayout())
    sizes = measure_state(executor)
    input_processor = InputProcessor(
        NoTokenizer(),
        vocab_size=1000,
        max_model_len=sizes.longest_sequence(num_pages),
        end_ids=frozenset(),
        defaults={},
    )
    return Driver(input_processor, make_core(executor, sizes, EngineOptions("fake", **options)))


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
