"""Support for gym-trading-env."""

from cptrl.envs.trading_env.import_guard import import_trading_env as import_trading_env
from cptrl.envs.trading_env.wrapper import RepairedTradingEnv as RepairedTradingEnv
