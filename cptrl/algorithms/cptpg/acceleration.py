"""Compilation and CUDA graphs for a trainer, each used only if it works and repays its cost."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor

from cptrl.algorithms.cptpg.trainer import Trainer
from cptrl.algorithms.cptpg.update import UpdateResult
from cptrl.algorithms.losses import compute_loss_sums
from cptrl.envs.batched import get_capabilities
from cptrl.rollouts.backends.selection import warn_of_fallback
from cptrl.rollouts.collection import step_rollout
from cptrl.rollouts.cuda_graph import NotCapturableError, capture_graph, check_returns_match
from cptrl.rollouts.member_envs import MemberEnvs
from cptrl.utils.devices import get_memory_capacity

# Compilation takes about 20 s, and saves about this many steps' worth of launch overhead.
_MIN_SEQUENTIAL_STEPS_TO_COMPILE = 150_000
_MIN_ITERATIONS_TO_CAPTURE = 8  # a capture costs about three eager iterations
_MAX_CAPTURED_STEPS, _MAX_CAPTURED_PADDING = 2048, 16  # a graph always runs the whole horizon


class Accelerator:
    """Runs a trainer's iterations on the fastest path that agrees with eager execution.

    Its choices depend only on the settings and the step budget, so a resumed run repeats them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._member = trainer, trainer.members[0]
        self._can_compile = not get_capabilities(self._member.env).has_expensive_steps
        self._is_compiled = False
        self.capture_obstacle: str | None = None
        self._graph: tuple[int, Callable[[], UpdateResult]] | None = None

    def describe(self) -> str:
        """Name the backend and the optimisations in use."""
        parts = [self.trainer.backend.name, *["torch.compile"] * self._is_compiled]
        if self._graph:
            return ", ".join([*parts, "CUDA graph"])
        return ", ".join(parts) + (
            f" (no CUDA graph: {self.capture_obstacle})" if self.capture_obstacle else ""
        )

    def has_graph(self) -> bool:
        return self._graph is not None

    def run_iteration(self, episode_count: int) -> UpdateResult:
        """As `Trainer.run_iteration`. The result is valid until the next call."""
        trainer, member = self.trainer, self._member
        sequential_steps = member.progress.budget / (episode_count * trainer.processes.size)
        should_compile = member.settings.compile
        if should_compile is None:
            should_compile = sequential_steps >= _MIN_SEQUENTIAL_STEPS_TO_COMPILE
        if (should_compile and self._can_compile) != self._is_compiled:
            self._graph = None
            self._set_compiled(False) if self._is_compiled else self._compile(episode_count)
        if self._graph and self._graph[0] != episode_count:
            self._graph = None
        is_worthwhile = sequential_steps >= _MIN_ITERATIONS_TO_CAPTURE * member.mean_length
        # The first iteration differs: it fits the input normaliser before the update.
        if (
            not self._graph
            and member.iteration_count
            and is_worthwhile
            and not self.capture_obstacle
        ):
            function = partial(trainer.run_iteration, episode_count, stop_early=False)
            generators = [x for copy in trainer.generators for x in copy]
            replay = self.try_capture(
                function, generators, trainer.envs, self._dry_run, _get_returns
            )
            self._graph = replay and (episode_count, replay)
        return self._graph[1]() if self._graph else trainer.run_iteration(episode_count)

    def try_capture[Result](
        self,
        function: Callable[[], Result],
        generators: list[torch.Generator],
        envs: MemberEnvs,
        dry_run: Callable[[], AbstractContextManager[object]],
        get_returns: Callable[[Result], Tensor],
    ) -> Callable[[], Result] | None:
        """Return `capture_graph`'s result, or None where a graph cannot be used."""
        max_steps = min(_MAX_CAPTURED_STEPS, _MAX_CAPTURED_PADDING * self._member.mean_length)
        device = self._member.device
        if (
            device.type != "cuda"
            or self.trainer.processes.size > 1
            or envs.horizon > max(max_steps, 128)
            or any(get_capabilities(env).has_expensive_steps for env in envs.envs)
        ):
            return None
        if (
            torch.cuda.memory_reserved(device) > get_memory_capacity(device) / 2
        ):  # each graph keeps its memory
            return None
        try:
            return capture_graph(function, generators, envs.envs, dry_run, get_returns)
        except NotCapturableError as error:
            self.capture_obstacle = str(error)
        except Exception as error:  # drivers and torch versions raise many types
            self.capture_obstacle = "the capture failed"
            warn_of_fallback("a CUDA graph", error)
        return None

    def _compile(self, episode_count: int) -> None:
        trainer = self.trainer
        with self._dry_run():
            expected = _get_returns(trainer.run_iteration(episode_count))
        self._set_compiled(True)
        failure = None
        try:
            with self._dry_run():
                check_returns_match(_get_returns(trainer.run_iteration(episode_count)), expected)
        except Exception as error:  # compilers raise many types
            failure = error
            warn_of_fallback("torch.compile", error)
        if trainer.processes.all_reduce_any(failure is not None, self._member.device):
            self._can_compile = False
            self._set_compiled(False)

    def _set_compiled(self, is_compiled: bool) -> None:
        trainer, self._is_compiled = self.trainer, is_compiled
        trainer.step_function = torch.compile(step_rollout) if is_compiled else step_rollout
        trainer.updater.loss_function = (
            torch.compile(compute_loss_sums) if is_compiled else compute_loss_sums
        )

    @contextmanager
    def _dry_run(self) -> Iterator[None]:
        """Undo an iteration's effect on the weights, the optimiser and the generators."""
        tensors = [*self.trainer.state.state_dict().values(), self.trainer.error_flags]
        saved = [tensor.clone() for tensor in tensors]
        self.trainer.seed_generators()
        try:
            yield
        finally:
            for tensor, original in zip(tensors, saved, strict=True):
                tensor.copy_(original)
            self.trainer.seed_generators()


def _get_returns(result: UpdateResult) -> Tensor:
    return result.batch.compute_returns()
