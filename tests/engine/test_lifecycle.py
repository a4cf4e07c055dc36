"""A request's life, from a fake model's point of view: anything may be aborted at any time."""

import pickle

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from sapwood import SamplingParams
from sapwood.core.outputs import Update
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.outputs.tracker import RequestTracker
from sapwood.engine.scheduling.sequence import Status
from tests.support.fake import continuation, fake_engine, real_engine

prompts = st.builds(
    lambda shared, own: ([0, 1] * 8)[:shared] + own,
    st.integers(0, 16),
    st.lists(st.integers(0, 2), min_size=1, max_size=6),
)


class Lifecycle(RuleBasedStateMachine):
    """Messages wait between steps, as they do in the engine's inbox, so aborts can come late."""

    groups = Bundle("groups")

    @initialize(
        num_pages=st.integers(9, 16),
        budget=st.integers(2, 30),
        runs_ahead=st.booleans(),
        max_running=st.integers(1, 5),
    )
    def start(self, num_pages, budget, runs_ahead, max_running):
        self.engine = fake_engine(num_pages, budget, runs_ahead, max_num_seqs=max_running)
        self.engine.tracker = RequestTracker(self.engine.messages.append, max_running)
        self.updates, self.aborted = {}, set()

    @rule(
        target=groups,
        texts=st.lists(prompts, min_size=1, max_size=3),
        n=st.integers(1, 3),
        max_tokens=st.integers(1, 12),
        priority=st.integers(0, 1),
        is_refused=st.sampled_from([False, False, True]),
    )
    def submit_or_refuse(self, texts, n, max_tokens, priority, is_refused):
        group, params = RequestGroup(is_limited=True), SamplingParams(n=n, max_tokens=max_tokens)
        for text in texts:
            self.engine.input_processor.add(group, text, params, priority=priority)
        if not is_refused:
            self.updates[group] = []
            self.engine.tracker.submit(group, self.updates[group].append)
        return group

    @rule(group=groups)
    def abort(self, group):
        self.aborted.add(group)
        self.engine.tracker.abort(group)

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.engine.exchange()
            self.engine.step()

    @precondition(lambda self: self.engine.scheduler.running)
    @rule(index=st.integers(0, 4))
    def preempt(self, index):
        scheduler = self.engine.scheduler
        scheduler.preempt(scheduler.running[index % len(scheduler.running)])

    @invariant()
    def every_sequence_is_in_one_queue(self):
        scheduler = self.engine.scheduler
        scheduler.audit()
        queued = [*scheduler.running, *scheduler.waiting]
        assert len(queued) == len(self.engine.core.sequences)
        assert set(queued) == set(self.engine.core.sequences.values())

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        self.engine.exchange()
        self.engine.finish()
        assert (self.engine.scheduler.cache.usage, self.engine.tracker.num_held_back) == (0, 0)
        for group, updates in self.updates.items():
            for index, spec in enumerate(group.specs):
                *earlier, last = own = [x for x in updates if x.index == index]
                assert not any(x.finish_reason for x in earlier)
                token_ids = [token for x in own for token in x.token_ids]
                assert token_ids == continuation(spec.prompt.token_ids, len(token_ids))
                if not (group in self.aborted and last.finish_reason == "abort"):
                    assert (last.finish_reason, len(token_ids)) == ("length", spec.max_tokens)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=100, stateful_step_count=25)


def test_a_long_list_of_prompts_takes_turns_with_a_later_request():
    engine, order = fake_engine(max_num_seqs=8), []
    tracker = engine.tracker = RequestTracker(engine.messages.append, 7)
    for name, count in (("list", 100), ("later", 1)):
        group = RequestGroup(is_limited=True)
        for token in range(count):
            engine.input_processor.add(group, [token], SamplingParams(max_tokens=2))
        tracker.submit(group, lambda update, name=name: order.append(name))
    assert tracker.num_held_back == 93
    engine.exchange()
    engine.finish()
    assert (order.index("later"), len(order)) == (7, 202)


def test_a_spec_that_has_been_serialised_gives_the_same_tokens(tiny):
    engine = real_engine(tiny)
    params = SamplingParams(seed=3, logit_bias={7: 2}, bad_words=["the fox"], ignore_eos=True)
    original = engine.add("the quick brown", params)
    engine.finish()
    copy, output = engine.core.add(pickle.loads(pickle.dumps(original.spec))), Update(0)
    while copy.status is not Status.FINISHED:
        engine.core.step()
        output.token_ids += [token for x in engine.core.take_outputs() for token in x.token_ids]
    assert len(output.token_ids) == 16
    assert output.token_ids == engine.outputs[original].token_ids
