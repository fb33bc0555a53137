"""The base of the framework adapters, which need the user's own records and no prompt."""

import threading
from collections.abc import Sequence
from typing import Any, Self

from shotcaller.config.files import load_settings
from shotcaller.config.settings import AUTO, Settings
from shotcaller.config.sources import build_column_mappings, load_pool
from shotcaller.data.columns import ColumnMapping, choose_mapping
from shotcaller.data.parsing import parse_example
from shotcaller.data.readers import read_records
from shotcaller.errors import ConfigError, ShotcallerError
from shotcaller.pipeline.selection import Selection
from shotcaller.selector import Selector


class RecordSelector:
    """Selects from the records of `pool`, which may start empty and grow. `config` and `keywords` are `Selector`'s.

    While there are fewer records than `shots`, a query gets all of them.
    """

    def __init__(self, pool: Any, config: Any = None, **keywords: Any) -> None:
        settings = load_settings(keywords, config)
        settings.validate_not_bound()
        if settings.id:
            raise ConfigError("id", f"cannot be set, because examples are identified by index; got {settings.id!r}")
        if settings.select != AUTO and not settings.labels:
            # The framework's model generates the output, so this model's context needs no room for it.
            settings = settings.replace(max_new_tokens=settings.max_new_tokens or 1)
        self._initialize(list(read_records(pool, _build_mappings(settings))), settings)
        self._update_selector()

    def __getstate__(self) -> tuple[list[Any], Settings]:
        return self.records, self.settings

    def __setstate__(self, state: tuple[list[Any], Settings]) -> None:
        self._initialize(*state)

    def __deepcopy__(self, _memo: object) -> Self:
        """Return this object, because DSPy's optimizers copy their programs and must not copy the model."""
        return self

    def add_record(self, record: Any) -> int:
        """Append `record` and return its index. It is encoded on the next query, together with other new records."""
        example = parse_example(0, record, choose_mapping([record], _build_mappings(self.settings)))
        if example.error or example.output is None:
            raise ShotcallerError(f"The example cannot be added: {example.error or 'its answer is empty'}.")
        with self._lock:
            self.records.append(record)
            return len(self.records) - 1

    def with_records(self, records: list[Any]) -> Self:
        """Return a selector for `records` with the same settings. It loads the model on its first query."""
        selector = type(self).__new__(type(self))
        selector._initialize(records, self.settings)
        return selector

    def select_indices(self, queries: Sequence[Any]) -> list[list[int]]:
        """Return, for each of `queries`, the indices of its demonstrations in `records`, in prompt order."""
        selector = self._update_selector()
        if selector is None:
            return [[] for _ in queries]
        selections = selector.select(queries)
        for query, selection in zip(queries, selections, strict=True):
            if selection.error:
                raise ShotcallerError(f"No examples can be selected for {query!r:.80}: {selection.error}.")
        return [self._get_indices(selection) for selection in selections]

    def select_records(self, query: Any) -> list[Any]:
        """Return the records that are the demonstrations of `query`, in prompt order."""
        (indices,) = self.select_indices([query])
        return [self.records[index] for index in indices]

    def _initialize(self, records: list[Any], settings: Settings) -> None:
        self.records = records
        self.settings = settings
        self._selector: Selector | None = None
        self._indexed_count = 0
        self._lock = threading.Lock()

    def _get_indices(self, selection: Selection) -> list[int]:
        # Only the framework's context matters, so demonstrations that did not fit ours are restored at the front.
        ids = [*selection.dropped_ids, *selection.demo_ids]
        surplus_count = max(0, len(ids) - self.settings.shots)
        return [int(example_id) for example_id in ids[surplus_count:]]

    def _update_selector(self) -> Selector | None:
        """Return a selector over all current records, or None if there are none."""
        with self._lock:
            if self._indexed_count == len(self.records):
                return self._selector
            pool = load_pool(self.records, self.settings)
            shots = min(self.settings.shots, len(pool))
            if self._selector and self._selector.settings.shots == shots:
                self._selector = self._selector.with_pool(pool)
            else:
                self._selector = Selector.from_settings(pool, self.settings.replace(shots=shots))
            self._indexed_count = len(self.records)
            return self._selector


def _build_mappings(settings: Settings) -> Sequence[ColumnMapping]:
    return build_column_mappings(settings, settings.load_task())
