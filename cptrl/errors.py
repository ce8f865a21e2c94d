"""Exceptions."""


class InputError(ValueError):
    """An invalid setting, file or environment. The message is one line and says how to fix it."""
