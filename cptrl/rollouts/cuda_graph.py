"""Capture of a function as one CUDA graph, checked against its direct execution."""

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from cptrl.envs.batched import BatchedEnv
from cptrl.rollouts.member_envs import list_attributes

_MAX_MISMATCH_FRACTION = 0.05  # rounding changes a few sampled actions, and so their episodes


class NotCapturableError(Exception):
    """The environment does work in Python or on the host that a replay would skip."""


def capture_graph[Result](
    function: Callable[[], Result],
    generators: Sequence[torch.Generator],
    envs: Sequence[BatchedEnv],
    dry_run: Callable[[], AbstractContextManager[object]],
    get_returns: Callable[[Result], Tensor],
) -> Callable[[], Result]:
    """Return a function that replays `function`. Each replay overwrites the previous result.

    Args:
        function: Runs episodes with fixed shapes.
        generators: Every generator that it uses. They may be reseeded between replays.
        envs: The environments that it steps.
        dry_run: A context that undoes the effects of one call, including on `generators`.
        get_returns: Selects what must agree between a direct call and a replay.
    """
    with torch.cuda.device(generators[0].device):
        attributes, stream = list_attributes(envs), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with (
            torch.cuda.stream(stream),
            dry_run(),
        ):  # this also compiles, and creates library handles
            expected = get_returns(function()).clone()
        torch.cuda.current_stream().wait_stream(stream)
        if list_attributes(envs) != attributes:
            raise NotCapturableError("the environment changes its attributes")
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(action="ignore"):  # deprecated in torch 2.16, needed in 2.11
            for generator in generators:
                graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = _call_without_synchronization(function)

    def replay() -> Result:
        with torch.cuda.device(generators[0].device):
            graph.replay()
        return result

    with dry_run():
        check_returns_match(get_returns(replay()), expected)
    return replay


def check_returns_match(actual: Tensor, expected: Tensor) -> None:
    """Raise unless nearly all episodes have the same return."""
    tolerance = 1e-3 * expected.nan_to_num(0, 0, 0).abs().mean().item()
    mismatch = 1 - actual.isclose(expected, 1e-3, tolerance, equal_nan=True).double().mean().item()
    if mismatch > _MAX_MISMATCH_FRACTION:
        raise ArithmeticError(
            f"{mismatch:.0%} of its returns differ from those of eager execution."
        )


def _call_without_synchronization[Result](function: Callable[[], Result]) -> Result:
    """Make torch raise before a device read, which would otherwise corrupt the capture."""
    mode, is_gc_enabled = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    gc.disable()  # so would the destructor of an earlier graph
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the same call has just succeeded outside the capture
        raise NotCapturableError(str(error).partition("\n")[0]) from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if is_gc_enabled:
            gc.enable()
