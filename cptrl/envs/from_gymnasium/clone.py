"""Deep copies of Gymnasium environments."""

import copy
import dis
import inspect
from types import CodeType
from typing import Any, cast

from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv, VectorWrapper

from cptrl.envs.trading_env.patch import list_shared_objects
from cptrl.envs.wrappers import Env, list_wrappers


def clone_env(env: Env) -> Env | None:
    """Deep-copy `env`, sharing only read-only data. Return None if it cannot be copied."""
    if env.render_mode == "human":
        return None
    memo: Any = {id(item): item for item in (env.unwrapped.spec, *list_shared_objects(env))}
    # EzPickle would rebuild these from their constructor's arguments, and lose every later change.
    ez_pickle_layers = [layer for layer in list_wrappers(env) if isinstance(layer, EzPickle)]
    try:
        if _has_stateful_function(env):
            return None
        memo |= {id(layer): object.__new__(type(layer)) for layer in ez_pickle_layers}
        for layer in ez_pickle_layers:
            vars(memo[id(layer)]).update(copy.deepcopy(vars(layer), memo))
        return copy.deepcopy(env, memo)
    except Exception:  # each lock, file or native handle raises a different exception type
        return None


def replace_sub_envs(vector_env: VectorEnv, envs: list[Env]) -> VectorEnv:
    """Shallow-copy a `SyncVectorEnv` and its wrappers, with `envs` as the sub-environments."""
    clone: Any = copy.copy(vector_env)
    if isinstance(vector_env, VectorWrapper):
        clone.env = replace_sub_envs(vector_env.env, envs)
    else:
        clone.envs = envs
    return cast(VectorEnv, clone)


def _has_stateful_function(env: Env) -> bool:
    """`deepcopy` shares functions: their references to `env` and their state would be shared."""
    layers = list_wrappers(env)
    referenced: list[object] = []
    for function in (x for layer in layers for x in vars(layer).values() if inspect.isfunction(x)):
        if _rebinds_outer_variable(function.__code__):
            return True
        closure = inspect.getclosurevars(function)
        referenced += *closure.nonlocals.values(), *closure.globals.values()
        referenced += function.__defaults__ or ()
    return any(getattr(x, "__self__", x) is layer for x in referenced for layer in layers)


def _rebinds_outer_variable(code: CodeType) -> bool:
    return any(
        instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        for instruction in dis.get_instructions(code)
    )
