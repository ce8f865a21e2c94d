"""A command's view of the `torchrun` job that started it. Without a job, torch is not imported."""

import functools
import os
from typing import Any


def is_launched() -> bool:
    """Return whether `torchrun` started this process. Other schedulers also set `RANK`."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_main_process() -> bool:
    """Return whether this process writes files: rank 0 of a job, or any process outside one."""
    return not (is_launched() and int(os.environ.get("RANK", 0)))


def all_gather_text(name: str, text: str) -> list[str]:
    """Return every rank's `text`, in rank order. All ranks must call this, once per `name`.

    It uses the job's key-value store, so it works before a device or process group is chosen.
    """
    store, rank, world_size = _connect_to_store()
    prefix = f"cptrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}"
    store.set(f"{prefix}/{rank}", text)
    texts = [store.get(f"{prefix}/{other}").decode() for other in range(world_size)]
    store.set(f"{prefix}/done/{rank}", "")
    if rank == 0:  # it may host the store, so it must not exit before the others have read
        store.wait([f"{prefix}/done/{other}" for other in range(world_size)])
    return texts


@functools.cache  # keeps a store hosted by rank 0 alive for the process group to reuse
def _connect_to_store() -> Any:
    from torch.distributed.rendezvous import rendezvous

    return next(rendezvous("env://"))
