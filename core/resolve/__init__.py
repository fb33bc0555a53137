"""Validates the settings against the pool and the model, and resolves every default, before any weights load."""

from shotcaller.resolve.resolver import resolve_config

__all__ = ["resolve_config"]
