"""Loads and identifies the components that users supply: graders, retrievers, encoders and generators."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from shotcaller.errors import ShotcallerError, describe_exception, format_option, validate_names
from shotcaller.fingerprints import compute_fingerprint, get_qualified_name, record_used_state
from shotcaller.hashing import hash_values

_module_lock = threading.RLock()


def is_plugin_reference(value: object) -> bool:
    """Return whether `value` is a string of the form `FILE.py:NAME`."""
    if not isinstance(value, str):
        return False
    path, _, name = value.rpartition(":")
    return path.endswith(".py") and bool(name)


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A user's component: an attribute of a Python file or of an importable module, or a Python object.

    A plugin from a file carries the file's source, so a worker on another node runs the same code without the file.
    """

    option_name: str  # the setting that the plugin is the value of
    name: str  # a short name, for tables
    label: str  # the string that is stored in the settings
    fingerprint: str  # a content hash, for resume checks and index keys
    is_object: bool = field(default=False, compare=False)
    path: str | None = field(default=None, compare=False)
    source: bytes | None = field(default=None, compare=False, repr=False)
    value: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def from_value(cls, option_name: str, value: object, base_directory: Path = Path()) -> Plugin:
        """Create the plugin for `value`, which is `FILE.py:NAME`, `module:NAME` or a Python object.

        A relative path starts at `base_directory`. A file is read but not executed, since a config or a task file may
        name components that the operation does not use. Errors name the setting `option_name`.
        """
        if isinstance(value, Plugin):
            return value
        if isinstance(value, str):
            return cls._from_reference(option_name, value, base_directory)
        definition = _get_definition(value)
        return cls(
            option_name=option_name,
            name=definition.__name__,
            label=get_qualified_name(definition),
            fingerprint=compute_fingerprint(value),
            is_object=True,
            value=value,
        )

    @classmethod
    def _from_reference(cls, option_name: str, reference: str, base_directory: Path) -> Plugin:
        location, _, name = reference.rpartition(":")
        if not location or not name:
            raise ShotcallerError(f"{format_option(option_name, reference)} must have the form FILE.py:NAME.")
        path = None
        source = None
        if location.endswith(".py"):
            path = os.path.abspath(base_directory / os.path.expanduser(location))
            try:
                source = Path(path).read_bytes()
            except (OSError, ValueError) as error:
                raise _build_load_error(option_name, reference, error) from None
        fingerprint = hash_values(name, repr(source or reference))
        return cls(
            option_name=option_name, name=name, label=reference, fingerprint=fingerprint, path=path, source=source
        )

    def load(self) -> Any:
        """Return the object that the plugin names. A file is executed once in each process."""
        if self.is_object:
            return self.value
        try:
            if self.path is None or self.source is None:
                return resolve_name(self.label)
            module = _load_module(self.path, self.source)
        except (Exception, SystemExit) as error:
            raise _build_load_error(self.option_name, self.label, error) from error
        option = format_option(self.option_name, self.label)
        defined_names = [name for name in vars(module) if not name.startswith("__")]
        validate_names([self.name], defined_names, f"{option} cannot be loaded: the file does not define")
        return getattr(module, self.name)

    def load_instance(self) -> Any:
        """Return the object that the plugin names, or a new instance of it if it is a class."""
        component = self.load()
        if not isinstance(component, type):
            return component
        try:
            return component()
        except (Exception, SystemExit) as error:
            raise _build_load_error(self.option_name, self.label, error) from error

    def record_use(self) -> None:
        """Keep `fingerprint` valid for an object whose state a finished job may have changed."""
        if self.is_object:
            record_used_state(self.value, self.fingerprint)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise an exception from the user's code as a `ShotcallerError` that names the setting and the plugin."""
        try:
            yield
        except ShotcallerError:
            raise
        except (Exception, SystemExit) as error:
            option = format_option(self.option_name, self.label)
            raise ShotcallerError(f"{option} failed ({describe_exception(error)}).") from error


def _build_load_error(option_name: str, label: str, error: BaseException) -> ShotcallerError:
    return ShotcallerError(f"{format_option(option_name, label)} cannot be loaded ({describe_exception(error)}).")


@functools.cache
def _get_module_name(path: str, source: bytes) -> str:
    """Return a module name that is the same in every process, so that pickled instances resolve their class."""
    return f"shotcaller_plugin_{hash_values(path, repr(source))}"


def _load_module(path: str, source: bytes) -> ModuleType:
    """Execute `source` as the module at `path`, unless this process has already done so."""
    module_name = _get_module_name(path, source)
    with _module_lock:
        if module_name in sys.modules:
            return sys.modules[module_name]
        # The file may import the modules in its own directory.
        directory = str(Path(path).parent)
        if directory not in sys.path:
            sys.path.append(directory)
        module = ModuleType(module_name)
        module.__file__ = path
        # The dataclass decorator looks the module up while the file is still executing.
        sys.modules[module_name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
        return module


def _get_definition(value: Any) -> Any:
    """Return the function or class that gives `value` its name."""
    while isinstance(value, functools.partial):
        value = value.func
    is_named = isinstance(value, type) or inspect.isroutine(value)
    return value if is_named and hasattr(value, "__qualname__") else type(value)
