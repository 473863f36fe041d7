"""Execution of a graph as a list of steps, with preallocated operands bound in advance."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Graph, map_arg

from .arena import assign_offsets
from .buffers import AliasAnalysis, assign_buffers
from .graph import (
    Node,
    evaluate_graph,
    evaluate_node,
    find_last_uses,
    get_outputs,
    iterate_calls,
)
from .operators import KernelOperator, ProgramStep, allocate_bytes, copy_with_strides


class _BufferPlan:
    """A graph whose operators write to buffers, and the offset of each buffer in an arena."""

    def __init__(self, graph: Graph, analysis: AliasAnalysis, strides: list[Any]) -> None:
        self.graph = graph
        self.buffers, self.views = assign_buffers(graph, analysis, strides)
        lifetimes = [buffer.lifetime for buffer in self.buffers.values()]
        self.offsets, self.arena_bytes = assign_offsets(lifetimes)


class _ProgramInstance:
    """The steps of a program on one arena's `memory`. Only one thread may use it at a time."""

    def __init__(self, plan: _BufferPlan, memory: Any) -> None:
        graph = plan.graph
        self.inputs = graph.find_nodes(op="placeholder")
        self.outputs = get_outputs(graph)
        self.static_values: dict[Node, Any] = {
            node: buffer.layout.view_memory(memory[offset:])
            for (node, buffer), offset in zip(plan.buffers.items(), plan.offsets, strict=True)
        }
        self.values: dict[Node, Any] = {}
        self.steps: dict[Node, ProgramStep] = {}
        last_uses = find_last_uses(graph)
        for node in iterate_calls(graph):
            has_static_operands = all(x in self.static_values for x in node.all_input_nodes)
            if node in plan.views and has_static_operands:
                self.static_values[node] = evaluate_node(node, self.static_values.__getitem__)
                continue
            if "out" in node.kwargs:
                self.static_values[node] = self.static_values[node.kwargs["out"]]
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self.static_values.get(x, x))
            if node in self.static_values:
                kwargs = {**kwargs, "out": self.static_values[node]}
            if node in self.static_values and has_static_operands:
                self.steps[node] = _bind_step(node.target, args, kwargs)
            else:
                released_nodes = [x for x in last_uses[node] if x not in self.static_values]
                self.steps[node] = partial(
                    _run_dynamic_step, self.values, node, (args, kwargs), released_nodes
                )

    def run(self, inputs: list[Any]) -> list[Any]:
        self.values.update(zip(self.inputs, inputs, strict=True))
        for step in self.steps.values():
            step()
        results = list(map_arg(self.outputs, self.values.__getitem__))
        self.values.clear()
        return results


def _bind_step(target: Any, args: Any, kwargs: Any) -> ProgramStep:
    # A view with the negative bit set is read through a copy, which each run must repeat.
    if isinstance(target, KernelOperator) and not any(x is not None and x.is_neg() for x in args):
        return target.bind(*args, **kwargs)
    return partial(target, *args, **kwargs)


def _run_dynamic_step(
    values: dict[Node, Any], node: Any, operands: Any, released_nodes: list[Node]
) -> None:
    args, kwargs = map_arg(operands, values.__getitem__)
    values[node] = node.target(*args, **kwargs)
    for operand in released_nodes:
        del values[operand]


class Arena:
    """The memory for the buffers of one call at a time, and the programs that are bound to it."""

    def __init__(self) -> None:
        self.memory = allocate_bytes(0)
        self.instances = WeakKeyDictionary[_BufferPlan, _ProgramInstance]()

    def bind_plan(self, plan: _BufferPlan) -> _ProgramInstance:
        if plan.arena_bytes > len(self.memory):
            self.instances.clear()
            self.memory = allocate_bytes(plan.arena_bytes)
        with torch.inference_mode(False):
            instance = self.instances[plan] = _ProgramInstance(plan, self.memory)
        return instance


class GraphProgram:
    """An executable graph with static sizes. `strides` holds each output's required strides.

    The first run only evaluates the nodes, since many sizes occur once. The second run also records
    strides and aliases, and assigns buffers. Later runs use an arena from `idle_arenas`, a pool
    that all programs of a frozen module share. All runs give the same bits.
    """

    UNBUFFERED_RUN_COUNT = 2

    def __init__(self, graph: Graph, strides: list[Any], idle_arenas: list[Arena]) -> None:
        self._graph, self._strides, self._idle_arenas = graph, strides, idle_arenas
        self._has_run = False
        self._plan: _BufferPlan | None = None

    def run(self, inputs: list[Tensor]) -> list[Any]:
        if (plan := self._plan) is None:
            return self._run_unbuffered(inputs)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = Arena()
        results = (arena.instances.get(plan) or arena.bind_plan(plan)).run(inputs)
        self._idle_arenas.append(arena)
        return results

    def _run_unbuffered(self, inputs: list[Tensor]) -> list[Any]:
        if self._has_run:
            graph = Graph()  # The assignment mutates the graph, which other threads may be reading.
            graph.output(graph.graph_copy(self._graph, {})).meta["val"] = None
            analysis = AliasAnalysis(graph)
            results = evaluate_graph(graph, inputs, analysis.record_node)
            self._plan = _BufferPlan(graph, analysis, self._strides)
        else:
            results, self._has_run = evaluate_graph(self._graph, inputs), True
        return list(map(copy_with_strides, results, self._strides))
