"""Reachability and episode lengths in the state graph of a finite MDP."""

from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor


def compute_distances(sources: Tensor, targets: Tensor, start: Tensor) -> tuple[Tensor, Any]:
    """Return the minimum number of steps to each state (inf if unreachable), and the graph.

    Args:
        sources: The source state of each edge, `[edges]`.
        targets: The target state of each edge, `[edges]`.
        start: Non-zero for each initial state, `[states]`.
    """
    edges = sources.numpy(), targets.numpy()
    graph = csr_array((np.ones(len(sources)), edges), shape=(len(start), len(start)))
    starts = np.flatnonzero(start.numpy())
    distances = csgraph.dijkstra(graph, indices=starts, unweighted=True, min_only=True)
    return torch.from_numpy(distances), graph


def compute_length_bounds(
    probabilities: Tensor, next_states: Tensor, start: Tensor, terminal: Tensor
) -> tuple[float, int | None]:
    """Return the minimum and maximum episode length, given the tensors of a `FiniteMDP`.

    The maximum is None if a cycle is reachable.
    """
    is_edge = (probabilities > 0) & ~terminal[:, None, None]
    distances, graph = compute_distances(is_edge.nonzero()[:, 0], next_states[is_edge], start)
    min_length = float(distances.where(terminal, torch.inf).min())
    reachable = np.flatnonzero(distances.isfinite().numpy())
    graph = graph[reachable][:, reachable]
    component_count, _ = csgraph.connected_components(graph, connection="strong")
    if component_count < len(reachable) or graph.diagonal().any():
        return min_length, None
    sorter, depth = TopologicalSorter(dict(enumerate(graph.tolil().rows))), 0
    sorter.prepare()
    while ready := sorter.get_ready():
        sorter.done(*ready)
        depth += 1
    return min_length, max(depth - 1, 1)
