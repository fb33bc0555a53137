"""Selects and orders the few-shot examples for each LLM query, and measures the effect."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shotcaller.data.example import Example
    from shotcaller.errors import ConfigError, ShotcallerError
    from shotcaller.jobs.api import Evaluation, compare, evaluate
    from shotcaller.pipeline.selection import Selection
    from shotcaller.retrievers.base import Retriever
    from shotcaller.selector import Selector

__all__ = [
    "ConfigError",
    "Evaluation",
    "Example",
    "Retriever",
    "Selection",
    "Selector",
    "ShotcallerError",
    "compare",
    "evaluate",
]

# Each name is imported on first use, so that a worker process imports only the modules that it needs.
_MODULE_BY_NAME = {
    "ConfigError": "errors",
    "Evaluation": "jobs.api",
    "Example": "data.example",
    "Retriever": "retrievers.base",
    "Selection": "pipeline.selection",
    "Selector": "selector",
    "ShotcallerError": "errors",
    "compare": "jobs.api",
    "evaluate": "jobs.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
