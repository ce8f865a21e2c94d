"""The learner classes by name, and the loading of a saved learner."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cptrl.algorithms.cptpg.learner import CPTPG
from cptrl.algorithms.cptpg.population import Population, broadcast_argument
from cptrl.algorithms.cptpg.settings import LearnerSettings
from cptrl.algorithms.spsa.learner import SPSA
from cptrl.algorithms.spsa.settings import SPSASettings
from cptrl.envs.batched import Step
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.envs.spaces import build_space
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.storage import agent_file, run_directory
from cptrl.storage.preference_file import build_preference
from cptrl.tabular.q_learning.learner import QLearning
from cptrl.tabular.q_learning.settings import QSettings
from cptrl.utils.devices import select_device

_LEARNERS = {
    "CPTPG": (CPTPG, LearnerSettings),
    "SPSA": (SPSA, SPSASettings),
    "QLearning": (QLearning, QSettings),
}
_MISMATCH_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    policy: nn.Module | None = None,
    preference: Preference | list[Preference] | None = None,
    device: str | torch.device = "auto",
    **options: Any,
) -> Any:
    """Load a saved learner. A file holds no code, so your own classes must be passed again.

    Args:
        path: A saved file or a run directory.
        env: The environment, needed only to train further. A population may need a list.
        policy: A new instance of your own feature extractor, if the learner used one.
        preference: Its preference, if that contains your own classes.
        device: Where to load it.
        **options: Other arguments of the learner, such as `validation_env`.
    """
    file = Path(path) / run_directory.AGENT if Path(path).is_dir() else Path(path)
    if not file.exists() and (Path(path) / run_directory.RUN).exists():
        raise InputError(
            f"{path} is unfinished. Run cptrl resume, or load its {run_directory.CHECKPOINT}."
        )
    checkpoint = agent_file.read_agent(file)
    try:
        if checkpoint.header["learner"] == "Population":
            return _restore_population(
                checkpoint, env, preference, options | {"policy": policy, "device": device}
            )
        agent = _create_learner(
            checkpoint.header, env, preference, policy, device=device, **options
        )
        agent.restore(checkpoint)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except _MISMATCH_ERRORS as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{file} is damaged, or does not fit these arguments: {reason}") from error
    return agent


def _create_learner(
    header: dict[str, Any], env: Any, preference: Any, policy: nn.Module | None, **options: Any
) -> Any:
    if policy is None and not isinstance(header["policy"], str):
        raise InputError(
            f"It needs your own {header['policy']['custom']}. Pass a new one as policy=."
        )
    placeholder = PlaceholderEnv(header)
    learner, settings_class = _LEARNERS[header["learner"]]
    if policy is not None or header["learner"] != "QLearning":  # it has no policy argument
        options["policy"] = header["policy"] if policy is None else policy
    # Only settings pass: another keyword, such as an environment id, could import code.
    settings = asdict(settings_class(**header["settings"]))
    agent = learner(
        placeholder if env is None else env,
        build_preference(header["preference"]) if preference is None else preference,
        horizon=placeholder.horizon,
        **{"seed": header["seed"], **settings, **options},
    )
    agent.policy.validate_spaces(placeholder.observation_space, placeholder.action_space)
    if agent.policy.horizon != placeholder.horizon:
        raise InputError(f"It needs episodes of up to {placeholder.horizon} steps, unlike env's.")
    return agent


def _restore_population(
    checkpoint: agent_file.AgentCheckpoint, env: Any, preference: Any, options: dict[str, Any]
) -> Population:
    """Lists are as for `Population`, or have one item an agent if it came from `from_agents`."""
    headers, shape = checkpoint.header["progress"]["members"], checkpoint.header["shape"]
    env_count, preference_count, seed_count = shape or (len(headers), len(headers), 1)
    envs = broadcast_argument("env", env, env_count)
    validation_envs = broadcast_argument(
        "validation_env", options.pop("validation_env", None), env_count
    )
    preferences = broadcast_argument("preference", preference, preference_count)
    agents, prepared = [], dict[tuple[int, int], Any]()
    for index, header in enumerate(headers):
        env_index, arguments = index * env_count // len(headers), []
        for source in (envs[env_index], validation_envs[env_index]):
            key = id(source), header["horizon"]  # members that share an environment step together
            if source is not None and key not in prepared:
                prepared[key] = prepare_env(
                    source, header["horizon"], select_device(options["device"])
                )
            arguments.append(prepared.get(key))
        own_preference = preferences[index // seed_count % preference_count]
        agents.append(
            _create_learner(
                header, arguments[0], own_preference, validation_env=arguments[1], **options
            )
        )
    population = Population.from_agents(agents, shape)
    population.restore(checkpoint)
    return population


class PlaceholderEnv:
    """Replaces the environment of an agent that is loaded only to act."""

    def __init__(self, header: dict[str, Any]) -> None:
        self.observation_space = build_space(header["observation_space"])
        self.action_space = build_space(header["action_space"])
        self.horizon: int = header["horizon"]

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        raise InputError("To train a saved agent further, load it with env=.")

    def step(self, state: Any, action: Tensor, generator: torch.Generator) -> Step:
        return self.reset(len(action), generator)
