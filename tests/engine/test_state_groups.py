"""Window and recurrent state in the scheduler and the cache, on a fake with pages of 4 tokens."""

import math
import random

import pytest

from sapwood import SamplingParams
from sapwood.cache.records import Records
from sapwood.cache.stores.memory import MemoryStore
from sapwood.cache.tiers import Tiers
from sapwood.core.state import StateLayout
from sapwood.engine.speculation.drafts import Drafter, Guess
from sapwood.engine.speculation.policy import DraftLengthPolicy
from tests.support.fake import Refuser, continuation, draft_always, fake_engine, next_token

WINDOW = StateLayout(windows=(10, 7))
RECURRENT = StateLayout(state_pages=3, max_pending=4)
BOTH = StateLayout(windows=(6,), state_pages=2, max_pending=4)
END = 999  # The control token that ends a message.
TEXT = list(range(100, 161))

any_layout = pytest.mark.parametrize(
    "layout", [WINDOW, RECURRENT, BOTH], ids=["window", "recurrent", "both"]
)
either_way = pytest.mark.parametrize("runs_ahead", [False, True])


def start(layout, num_pages=400, budget=512, runs_ahead=False, store=None, **options):
    engine = fake_engine(num_pages, budget, runs_ahead, layout, **options)
    engine.input_processor.tokenizer.control_ids = frozenset([END])
    if store is not None:
        executor, cache = engine.core.executor, engine.scheduler.cache
        records = Records(bytes(32), executor.page_bytes)
        engine.scheduler.tiers = Tiers(cache, executor, records, {"host": store}, lambda: math.inf)
    return engine


def message(first, length=20):
    return [*range(first, first + length), END]


def num_computed(engine):
    return sum(map(sum, engine.core.executor.batches))


@any_layout
@either_way
def test_hits_land_where_conversations_part(layout, runs_ahead):
    engine = start(layout, runs_ahead=runs_ahead)
    first = [*TEXT, END, *message(200), 1, 2]
    reply = engine.run(first, 30).token_ids
    assert engine.run([*first, *reply, END, 7]).num_cached_tokens == len(first) + 29
    assert engine.run([*first[:-1], 5, 6, 7]).num_cached_tokens >= len(first) - 3
    assert engine.run([*TEXT, END, *message(300), 1, 2]).num_cached_tokens >= len(TEXT)


@any_layout
def test_a_miss_leaves_a_checkpoint_at_the_fork_that_it_found(layout):
    engine = start(layout)
    hits = [engine.run([*TEXT, *[i] * 40]).num_cached_tokens for i in range(3)]
    assert hits == [0, 0, len(TEXT)]


@any_layout
def test_a_long_prompt_has_checkpoints_at_intervals_and_before_its_question(layout):
    engine, document = start(layout, 2000), [i % 900 for i in range(800)]
    engine.run(document)
    assert engine.run([*document[:-100], 950]).num_cached_tokens == 800 - 128
    assert 250 < engine.run([*document[:500], 950]).num_cached_tokens < 500


@any_layout
@either_way
@pytest.mark.parametrize("budget", [10, 512])
@pytest.mark.parametrize("seen_before", [False, True])
def test_a_prefix_that_arrives_together_is_computed_once(layout, runs_ahead, budget, seen_before):
    engine = start(layout, 800, budget, runs_ahead)
    if seen_before:  # Its pages are cached, with no checkpoint at the fork.
        engine.run([*TEXT, *[50] * 30])
    before = num_computed(engine)
    for i in range(8):
        engine.add([*TEXT, *[i] * 30])
    engine.finish()
    assert num_computed(engine) - before == len(TEXT) + 8 * 30


@any_layout
def test_choices_share_their_prompt(layout):
    engine = start(layout)
    engine.run([*TEXT, END, 1, 2], SamplingParams(n=5, max_tokens=1))
    assert num_computed(engine) == len(TEXT) + 3 + 4


@any_layout
@pytest.mark.parametrize("together", [False, True])
def test_scoring_reuses_a_shared_beginning(layout, together):
    engine = start(layout)
    for i in range(6):
        (engine.add if together else engine.run)(
            [*TEXT, *[i] * 30], SamplingParams(prompt_logprobs=0, max_tokens=1)
        )
    engine.finish()
    assert num_computed(engine) <= (2 - together) * len(TEXT) + 6 * 31


@either_way
def test_a_window_slides_so_that_a_long_request_fits(runs_ahead):
    engine = start(WINDOW, 130, 8, runs_ahead)
    length = engine.input_processor.max_model_len
    assert length > 2.5 * 130 * 4 / 3  # Over what fits if all three groups keep every page.
    prompt = [i % 900 for i in range(length - 50)]
    assert engine.run(prompt, 50).token_ids == continuation(prompt, 50)
    assert engine.scheduler.num_preemptions == 0


def test_a_snapshot_that_saves_little_is_evicted_before_an_older_one_that_saves_much():
    engine, cache = (engine := start(StateLayout(state_pages=19), 130)), engine.scheduler.cache
    prompts = [TEXT, *([i] * 6 for i in range(8))]
    for prompt in prompts:
        engine.run(prompt)
    hits = [cache.match(None, prompt, len(prompt) - 1).num_tokens for prompt in prompts]
    assert (hits[0], hits[1], hits[-1]) == (len(TEXT) - 1, 0, 5)
    for i in range(100):  # It does age.
        engine.run([200 + i] * 6)
    assert cache.match(None, TEXT, len(TEXT)).num_tokens == 0


@either_way
def test_a_cache_with_no_room_for_a_snapshot_still_serves(runs_ahead):
    engine = start(RECURRENT, 17 + 2 * 4, runs_ahead=runs_ahead)
    sequence = engine.add([*TEXT[:30], END, *TEXT[31:]], SamplingParams(n=2, max_tokens=7))
    engine.finish()
    expected = continuation(sequence.prompt.token_ids, 7)
    assert [output.token_ids for output in engine.outputs.values()] == [expected] * 2
    assert engine.scheduler.num_preemptions == 0


@any_layout
def test_a_restart_resumes_from_the_stored_checkpoints(layout):
    store, first = MemoryStore(1 << 30), [*TEXT, END, *message(200), 1, 2]
    engine = start(layout, store=store)
    reply = engine.run(first, 30).token_ids
    engine.core.close(flushes=True)
    for prompt, shared in [([*first, *reply, 7], len(first) + 29), ([*TEXT, 7, 8], len(TEXT))]:
        engine = start(layout, store=store)
        expected = shared if layout.state_pages else shared - shared % 4
        assert engine.scheduler.tiers.count(None, prompt)["host"].usable == expected
        assert engine.run(prompt, 3).num_cached_tokens == expected
        engine.core.close(flushes=False)


class Guesser(Drafter):
    def __init__(self, rng):
        self.rng = rng

    def guess(self, drafts):
        right = [next_token([*x.sequence.tokens, *x.token_ids]) for x in drafts]
        return [Guess(x if self.rng.random() < 0.8 else 9, 0, 0.9) for x in right]


def fail_at_times(executor, rng):
    """A batch of several chunks fails after it has written all of its pages."""
    forward, sample = executor.forward, executor.sample

    def flaky_forward(batch):
        if len(batch) > 1 and rng.random() < 0.05:
            executor.run(batch)
            raise ValueError("unlucky")
        forward(batch)

    def flaky_sample(specs):
        if len(executor.batches[-1]) > 1 and rng.random() < 0.05:
            raise ValueError("unlucky")
        return sample(specs)

    executor.forward, executor.sample = flaky_forward, flaky_sample


def random_request(engine, rng):
    earlier = [[*x.prompt.token_ids, *output.token_ids] for x, output in engine.outputs.items()]
    shared = rng.choice([[0, 1] * 8 + [END] + [1, 0] * 8, *earlier])
    prompt = shared[: rng.choice([99, rng.randrange(40)])]
    prompt += rng.choices([0, 1, 2, END], k=rng.randint(1, 14))
    params = SamplingParams(
        n=rng.choice([1, 1, 3]),
        max_tokens=rng.choice([0, 1, 5, 16, 40]),
        stop_token_ids=rng.choice([[], [], [2]]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    options = {"priority": rng.randrange(2), "cache_salt": rng.choice([None] * 5 + ["salt"])}
    sequence = engine.add(prompt[: rng.choice([5, 48, 48])], params, **options)
    sequence.matcher = Refuser(rng) if rng.random() < 0.3 else None


@any_layout
@either_way
@pytest.mark.sweep(5)
def test_pages_balance_and_answers_hold_whatever_happens(layout, runs_ahead):
    num_preemptions = num_hits = num_accepted = num_restored = 0
    for seed in range(20):
        rng = random.Random(seed)
        budget, is_caching = rng.choice([1, 3, 9, 30]), rng.random() < 0.85
        least = start(layout, 400, budget, runs_ahead).scheduler.cache.sizes.sequence_pages(64)
        num_pages = least + rng.choice([0, 3, 10, 20, 200])
        store = MemoryStore(rng.choice([1, 9]) << 17) if is_caching and seed % 4 == 0 else None
        engine = start(
            layout, num_pages, budget, runs_ahead, store, enable_prefix_caching=is_caching
        )
        fail_at_times(engine.core.executor, rng)
        policy = DraftLengthPolicy(Guesser(rng), engine.scheduler.cache, 6, budget)
        if rng.random() < 0.5:
            draft_always(policy)
            engine.core.draft_policy = policy
        for _ in range(12):
            random_request(engine, rng)
            for _ in range(rng.choice([0, 1, 4, 20])):
                engine.step()
            if rng.random() < 0.2:
                engine.abort(rng.choice(list(engine.outputs)))
        engine.finish()

        assert engine.scheduler.cache.num_available == num_pages
        for sequence, output in engine.outputs.items():
            prompt = sequence.prompt.token_ids
            assert output.finish_reason != "error"
            assert output.token_ids == continuation(prompt, len(output.token_ids))
            if output.finish_reason != "abort" and sequence.spec.scores_prompt:
                scored = [(x.token_id, -x.logprob) for x in output.prompt_logprobs]
                assert scored == [(token, i) for i, token in enumerate(prompt)][1:]
            num_hits += output.num_cached_tokens > 0
            num_restored += bool(sequence.admission and sequence.admission.num_restored)
        engine.scheduler.cache.clear()
        engine.scheduler.audit()
        assert engine.scheduler.cache._pool.num_free == num_pages
        engine.core.close(flushes=False)
        num_preemptions += engine.scheduler.num_preemptions
        num_accepted += policy.num_accepted
    assert min(num_preemptions, num_hits, num_accepted, num_restored) > 0
