"""Checks for optional dependencies, and faster imports of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from shotcaller.errors import ShotcallerError


def require_module(module: str, extra: str) -> None:
    """Raise `ShotcallerError` if `module`, which the package extra `extra` provides, is not installed.

    The message lists the extra's requirements, because those can be installed however shotcaller itself was.
    """
    if find_spec(module):
        return
    from importlib.metadata import requires

    requirements = (line.partition(";") for line in requires("shotcaller") or ())
    arguments = " ".join(f'"{name.strip()}"' for name, _, marker in requirements if f'"{extra}"' in marker)
    raise ShotcallerError(
        f"This needs the extra `{extra}`, as {module} is not installed: run `pip install {arguments}`."
    )


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which takes a quarter of the time of importing PyTorch and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This moves the new objects to the oldest generation, so the next two collections skip them too.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
