"""Iteration helpers that the standard library lacks."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice


def group_indices_by_key[K: Hashable](keys: Iterable[K]) -> dict[K, list[int]]:
    """Map each distinct key to the indices at which it occurs in `keys`."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return indices


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A], thread_count: int = 8) -> Iterator[B]:
    """Yield `function(item)` for each of `items`, in order, computing at most `thread_count` results ahead.

    The calls run in the caller's thread if `thread_count` is 0 or there is only one item.
    """
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    remaining = chain(first_items, remaining)
    if not thread_count or len(first_items) <= 1:
        yield from map(function, remaining)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        futures = deque(executor.submit(function, item) for item in islice(remaining, thread_count))
        for item in remaining:
            result = futures.popleft().result()
            futures.append(executor.submit(function, item))
            yield result
        for future in futures:
            yield future.result()
