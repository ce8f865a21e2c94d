"""Gymnasium ids of the reference problems. Registration does not import torch."""

import gymnasium

GRID_SIZES = (3, 5, 9, 15, 25)

# name: (factory in cptrl.envs.problems, factory arguments, max_episode_steps)
_PROBLEMS: dict[str, tuple[str, tuple[int, ...], int]] = {
    "OneChoice": ("one_choice", (), 1),
    "HouseMoney": ("house_money", (), 2),
    "MixedBet": ("mixed_bet", (), 2),
    **{f"ScalingGrid{n}x{n}": ("scaling_grid", (n,), 10 * n) for n in GRID_SIZES},
    "BusyTown": ("busy_town", (), 100),
    "BusyCity": ("busy_city", (), 100),
    "Electricity": ("Electricity", (), 12),
    "Casino": ("casino", (5,), 5),
    "CasinoSixRounds": ("casino", (6,), 6),
    "GridWorld": ("grid_world", (), 200),
    "RideSharing": ("ride_sharing", (), 6),
}


def register() -> None:
    """Register every problem as `cptrl/NAME-v0`. Idempotent."""
    for name, (factory_name, arguments, max_episode_steps) in _PROBLEMS.items():
        if (env_id := f"cptrl/{name}-v0") not in gymnasium.registry:
            gymnasium.register(
                env_id,
                "cptrl.envs.problems:_as_gymnasium",
                max_episode_steps=max_episode_steps,
                kwargs={"maker": factory_name, "arguments": arguments},
            )
