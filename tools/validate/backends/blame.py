"""Joins the replays of our own runs into one verdict for each node of the user's file.

A fault shows in every replay whose spans hold it. The one that can place it best takes the blame.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from ortgrad.tools.report import Evidence, NodeResult
from ortgrad.tools.validate.replay.verdicts import Verdicts

Results = Mapping[str, NodeResult]


class Replays(NamedTuple):
    nodes: Verdicts  # The converted model, node by node.
    kernels: Verdicts  # The internal operators of the optimized graph, on their own references.
    rewrite: Verdicts  # The tensors of the optimized graph, on the nodes that they stand for.
    fusions: Verdicts  # The same, once ORT is free to fuse the standard nodes that are left.

    def blame(self, notes: list[str]) -> tuple[tuple[NodeResult, ...], Evidence | None]:
        nodes, kernels, rewrite, fusions = (each.by_users_node() for each in self)
        failures = _new_failures(nodes, {})
        sources = dict.fromkeys(failures, self.nodes)
        for name, kernel in _new_failures(kernels, failures).items():
            failures[name] = _kernel_failure(kernel, rewrite[name])
            sources[name] = self.rewrite
        for source, results, cause in (
            (self.rewrite, rewrite, "ortgrad's optimizer rewrote it"),
            (self.fusions, fusions, "ORT was free to fuse it"),
        ):
            for name, result in _new_failures(results, failures).items():
                failures[name] = _with_cause(result, f"it passes alone, but not once {cause}")
                sources[name] = source

        notes += _unproved(nodes, self.rewrite.unproved())
        runs_as = self.kernels.op_types_by_users_node()
        merged = tuple(
            dataclasses.replace(
                failures.get(name, node), problem=node.problem, runs_as=runs_as.get(name, ())
            )
            for name, node in nodes.items()
        )
        first = next((name for name in nodes if name in failures), None)
        return merged, None if first is None else sources[first].evidence(about=first)


def _new_failures(results: Results, known: Results) -> dict[str, NodeResult]:
    """Returns the failures that no known failure explains."""
    return {
        name: result
        for name, result in results.items()
        if result.verdict == "fail" and known.keys().isdisjoint((name, *result.span))
    }


def _kernel_failure(kernel: NodeResult, rewrite: NodeResult) -> NodeResult:
    """Describes the failure of a fused kernel.

    If the user's own tensor is wrong too, that is the one to show, and to save as evidence.
    """
    if rewrite.verdict == "fail":
        kernel = dataclasses.replace(kernel, worst=rewrite.worst, ratio=rewrite.ratio)
    return _with_cause(kernel, "it passes alone, but not the kernel that a session runs for it")


def _with_cause(result: NodeResult, cause: str) -> NodeResult:
    return dataclasses.replace(result, detail=f"{cause}: {result.detail}")


def _unproved(nodes: Results, reasons: Mapping[str, str]) -> list[str]:
    names = [name for name, node in nodes.items() if node.verdict == "pass" and name in reasons]
    if not names:
        return []
    example = f"such as {names[0]!r}: {reasons[names[0]]}"
    return [f"the optimizer's rewrite of {len(names)} node(s) was not checked, {example}"]
