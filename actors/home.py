"""Restores HOME in the workers of a private Ray, which starts with a temporary one.

Workers need the real directory for the model cache and for credentials. A Ray runtime environment could set it, but
makes every Ray process start twice.
"""

import os

REAL_HOME_VARIABLE = "SHOTCALLER_REAL_HOME"


def restore_home() -> None:
    """Set HOME to the value of the environment variable `REAL_HOME_VARIABLE`, if there is one."""
    if home := os.environ.pop(REAL_HOME_VARIABLE, None):
        os.environ["HOME"] = home
