from .reader import Inspection as Inspection
from .reader import inspect_prices as inspect_prices
from .reader import read_prices as read_prices
