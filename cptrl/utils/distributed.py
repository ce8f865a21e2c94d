"""Collective operations over the processes of a `torchrun` job."""

import atexit
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad


class ProcessGroup(NamedTuple):
    """The whole job, or this process alone, for which every operation is the identity."""

    rank: int = 0
    size: int = 1

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every process's `tensor`."""
        if self.size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_sum_ragged(self, tensor: Tensor) -> Tensor:
        """Sum `[steps, ...]` tensors whose step counts differ between processes."""
        if self.size == 1:
            return tensor
        missing = max(self.all_gather_object(len(tensor))) - len(tensor)
        padded = pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing))
        return self.all_reduce_sum(padded)[: len(tensor)]

    def all_reduce_any(self, flag: bool, device: torch.device) -> bool:
        """Return whether `flag` is true in any process."""
        if self.size == 1:
            return flag
        return bool(self.all_reduce_sum(torch.tensor(int(flag), device=device)))

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate every process's `tensor` along the last axis."""
        if self.size == 1:
            return tensor
        shards = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        dist.all_gather(shards, tensor.contiguous())
        return torch.cat(shards, -1)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every process's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def get_local_shard(self, gathered: Tensor) -> Tensor:
        """Return this process's part of a result of `all_gather`."""
        return gathered if self.size == 1 else gathered.chunk(self.size, -1)[self.rank]

    def broadcast_weights(self, module: nn.Module) -> None:
        """Copy the state of `module` from rank 0 to every process."""
        for tensor in module.state_dict().values() if self.size > 1 else ():
            dist.broadcast(tensor, 0)


def init_process_group(device: torch.device) -> None:
    """Join the job, if `torchrun` started this process."""
    if _is_torchrun_process() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)  # otherwise NCCL binds every process to device 0
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_destroy_process_group)


def get_world() -> ProcessGroup:
    """Return the group of all processes in the job."""
    if dist.is_available() and dist.is_initialized():
        return ProcessGroup(dist.get_rank(), dist.get_world_size())
    return ProcessGroup()


def get_local_rank() -> int:
    """Return this process's index on its machine. Outside a job, LOCAL_RANK is ignored."""
    in_job = _is_torchrun_process() or get_world().size > 1
    return int(os.environ.get("LOCAL_RANK", 0)) if in_job else 0


def _is_torchrun_process() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def _destroy_process_group() -> None:
    """Without this, a communication thread can outlive the interpreter and abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
