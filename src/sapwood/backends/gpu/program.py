"""A graph as a list of calls on one rank's shard of the weights."""

from collections.abc import Iterable

from torch import Tensor

from sapwood.backends.gpu.lowering import OPS, Builder, Step
from sapwood.backends.gpu.step.inputs import BatchInputs
from sapwood.core.graph import Node
from sapwood.core.ops.rows import HiddenStates

Result = tuple[Tensor, Tensor | None]  # The logits, and the hidden states if a model exposes any.
Values = dict[Node, Tensor]


class Program:
    """The lowered steps of one graph, in order."""

    def __init__(self, builder: Builder) -> None:
        graph = builder.graph
        OPS.check(graph)
        steps, made = list[Step](), set[Node]()
        for node in graph.nodes:
            if node not in made:
                steps.append(OPS.lower(builder, node))
                made.update(steps[-1].outputs)
        self.tile_tokens = builder.tile_tokens
        self._result, self._group = graph.result, builder.group
        self._is_result_split = graph.result in builder.shards.columns
        self.hidden_states_node = next(iter(graph.of_type(HiddenStates)), None)

        # Each step, with the tensors that it is the last to read. A step with no effect goes.
        self.steps: list[tuple[Step, set[Node]]] = []
        self.results: set[Node] = {graph.result, *graph.of_type(HiddenStates)}
        needed = set(self.results)
        for step in reversed(steps):
            if needed.intersection(step.outputs) or step.outputs[0].keeps_state:
                self.steps.insert(0, (step, set(step.inputs) - needed))
                needed.update(step.inputs)
        self.waits = any(step.waits for step, _ in self.steps)

    def run(self, inputs: BatchInputs) -> Result:
        """The logits are whole on every rank. The token ids must hold no placeholders."""
        values: Values = {}
        run_steps(self.steps, inputs, values)
        return self.result(values)

    def result(self, values: Values) -> Result:
        """Takes what the last step has left."""
        logits = values[self._result]
        if self._is_result_split:
            logits = self._group.all_gather_columns(logits, self._result.width)
        return logits, values[self.hidden_states_node] if self.hidden_states_node else None

    def release(self) -> None:
        """Drops the calls, which hold the weights."""
        self.steps.clear()


def run_steps(steps: Iterable[tuple[Step, set[Node]]], inputs: BatchInputs, values: Values) -> None:
    """Adds each step's results to `values`, and drops those that it is the last to read."""
    for step, dead in steps:
        results = step.call(inputs, *(values[node] for node in step.inputs))
        values.update(zip(step.outputs, results, strict=True))
        for node in dead:
            del values[node]
