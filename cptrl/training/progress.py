"""The step range and identity of one call of `learn`."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from cptrl.utils.validation import validate_number


@dataclass
class TrainingProgress:
    """One call of `learn`, which may be resumed in several processes."""

    start_step: int = 0
    end_step: int = 0
    run_id: int = 0
    """A random number that identifies its checkpoint and its logs."""
    elapsed_seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each TensorBoard tag."""

    @property
    def budget(self) -> int:
        return self.end_step - self.start_step

    def extend(self, step: int, total_timesteps: float) -> Self:
        """Return the progress of a new call, from `step` for `total_timesteps` steps."""
        validate_number("total_timesteps", total_timesteps, 1)  # users often write 1e6
        end_step = step + int(total_timesteps)
        return type(self)(step, end_step, secrets.randbits(48), metrics=self.metrics)

    def to_header(self) -> dict[str, Any]:
        steps = {"start": self.start_step, "goal": self.end_step, "key": self.run_id}
        return {"course": steps, "seconds": self.elapsed_seconds, "figures": self.metrics}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        start_step, end_step, run_id = (int(header["course"][x]) for x in ("start", "goal", "key"))
        return cls(start_step, end_step, run_id, header["seconds"], dict(header["figures"]))
