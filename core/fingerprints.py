"""Identifies a user's Python object by its code and state, in the same way in every process."""

import functools
import hashlib
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from shotcaller.hashing import hash_values

MAX_HASH_DEPTH = 24
MAX_HASHED_TENSOR_ELEMENTS = 4096
SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
LIBRARY_DIRECTORIES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))

# Maps the hash of an object that a job has used to the fingerprint that it had before.
_initial_fingerprints: dict[str, str] = {}


def compute_fingerprint(value: object) -> str:
    """Return a hash of the code and state of `value`, ignoring the changes that `record_used_state` was told of."""
    state_hash = hash_values(_ObjectHasher().hash_object(value))
    return _initial_fingerprints.get(state_hash, state_hash)


def record_used_state(value: object, fingerprint: str) -> None:
    """Make the present state of `value` have the `fingerprint` that it had before a job called it.

    Calls fit a retriever, fill caches and increase counters. Such an object can still resume the job's run.
    """
    _initial_fingerprints[hash_values(_ObjectHasher().hash_object(value))] = fingerprint


def get_qualified_name(definition: Any) -> str:
    """Return the module and the name of the function or class `definition`."""
    return f"{getattr(definition, '__module__', None) or 'builtins'}.{definition.__qualname__}"


def _is_from_standard_library(definition: Any) -> bool:
    package_name = (definition.__module__ or "builtins").partition(".")[0]
    return package_name in sys.stdlib_module_names


def _is_from_library(definition: Any) -> bool:
    """Return whether the function or class `definition` belongs to Python or to an installed package."""
    module_path = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    return _is_from_standard_library(definition) or module_path.startswith(LIBRARY_DIRECTORIES)


class _ObjectHasher:
    """Hashes the code and state of an object, without memory addresses, line numbers or the order of sets.

    The hash is best-effort: it omits the private attributes of library objects, which hold connections and caches,
    the data that the code reads from files, and everything that is nested more than `MAX_HASH_DEPTH` levels deep.
    """

    def __init__(self) -> None:
        # Each object is kept beside its hash, so that its id is not reused while hashing continues.
        self._visited: dict[int, tuple[object, str]] = {}
        self._depth = 0

    def hash_object(self, value: object) -> str:
        """Return a string that identifies `value`."""
        if isinstance(value, SCALAR_TYPES):
            return repr(value)
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        type_name = get_qualified_name(type(value))
        if self._depth >= MAX_HASH_DEPTH:
            return type_name
        self._visited[id(value)] = (value, type_name)  # ends a reference cycle
        self._depth += 1
        try:
            parts = [type(value), *self._list_parts(value)]
            object_hash = hash_values([self.hash_object(part) for part in parts])
        except Exception:  # an object that cannot be inspected is identified by its type
            object_hash = type_name
        finally:
            self._depth -= 1
        self._visited[id(value)] = (value, object_hash)
        return object_hash

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the values that determine the behavior of `value`."""
        match value:
            case Mapping():
                return sorted(self.hash_object(item) for item in value.items())
            case set() | frozenset():
                return sorted(self.hash_object(item) for item in value)
            case list() | tuple() | deque():
                return list(value)
            case ModuleType():
                return [value.__name__]
            case type():
                return _list_class_parts(value)
        return _list_callable_parts(value) or _list_instance_parts(value)


def _list_callable_parts(value: object) -> list[Any]:
    """Return the code and bound values of a function or a wrapper of one, or an empty list for any other `value`."""
    match value:
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, _get_referenced_globals(value)]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial() | functools.partialmethod():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
    wrapped = getattr(value, "__wrapped__", None)  # staticmethod, classmethod and functools.cache
    return [wrapped] if wrapped else []


def _get_referenced_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` uses, except for modules and libraries' objects, such as clients."""
    if _is_from_library(function):
        return {}
    names: set[str] = set()
    pending_code = [function.__code__]
    while pending_code:
        code = pending_code.pop()
        names.update(code.co_names)
        pending_code.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return {
        name: function.__globals__[name]
        for name in sorted(names & function.__globals__.keys())
        if not name.startswith("__") and _is_data_or_code(function.__globals__[name])
    }


def _is_data_or_code(value: object) -> bool:
    if isinstance(value, (*SCALAR_TYPES, dict, list, tuple, set, frozenset, FunctionType, type)):
        return True
    return hasattr(type(value), "__array__") or not _is_from_library(type(value))


def _list_class_parts(class_: type) -> list[Any]:
    """Return the name of `class_`, and the methods and class attributes that the user defined."""
    parts: list[Any] = [get_qualified_name(class_)]
    for base in class_.__mro__:
        if not _is_from_library(base):
            parts.append({name: item for name, item in vars(base).items() if not _is_class_metadata(name, item)})
    return parts


def _is_class_metadata(name: str, value: object) -> bool:
    """Return whether Python generated the class attribute `name`, which may hold line numbers, caches or addresses."""
    return name == "__annotate_func__" or (name.startswith("__") and not callable(value))


def _list_instance_parts(instance: Any) -> list[Any]:
    """Return the state of `instance`."""
    class_ = type(instance)
    if inspect.isbuiltin(instance):
        return [get_qualified_name(instance), instance.__self__]
    if _is_from_standard_library(class_) and class_ is not SimpleNamespace:
        # A repr in angle brackets or with an address describes a resource of this process, such as a lock or a file.
        text = repr(instance)
        return [] if text.startswith("<") or " at 0x" in text else [text]
    if hasattr(class_, "__array__"):
        return _list_array_parts(instance)
    attributes = _get_attributes(instance)
    if _is_from_library(class_) and class_ is not SimpleNamespace:
        attributes = {name: item for name, item in attributes.items() if not name.startswith("_")}
    weights = instance.state_dict() if hasattr(class_, "state_dict") else None
    return [attributes, weights]


def _get_attributes(instance: object) -> dict[str, Any]:
    """Return the attributes of `instance`, from its dictionary and its slots."""
    attributes = dict(getattr(instance, "__dict__", {}))
    for name, descriptor in inspect.getmembers_static(type(instance), inspect.ismemberdescriptor):
        if not name.startswith("__") and hasattr(instance, name):
            attributes[name] = descriptor.__get__(instance)
    return attributes


def _list_array_parts(value: Any) -> list[Any]:
    """Return the shape and the elements of an array, a table or a tensor."""
    if hasattr(value, "detach"):  # a tensor is sampled, since a model's weights can take minutes to hash
        elements = value.detach().flatten()
        stride = max(1, len(elements) // MAX_HASHED_TENSOR_ELEMENTS)
        return [tuple(value.shape), repr(elements[::stride].tolist())]
    array = value.__array__()
    if array.dtype.hasobject:
        return [array.tolist()]
    return [array.shape, str(array.dtype), hashlib.blake2b(array.tobytes()).hexdigest()]
