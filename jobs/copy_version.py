"""Checks selections that were stored under version 1 of the definition of a copy, which matched fewer pool rows."""

import logging
import unicodedata
from functools import cache

from shotcaller.candidates import CandidateMask
from shotcaller.data.copies import COPY_VERSION_KEY
from shotcaller.data.example import Example, ExampleId
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.store import StageStore

CAUSE = (
    "an earlier version of shotcaller, which did not exclude copies of a query that differ from it in punctuation, "
    "typography or spacing, or that are turns of a chat"
)

logger = logging.getLogger(__name__)


def validate_copy_version(stage: StageStore, pool: Pool, queries: ExampleStore) -> None:
    """Raise if `stage` has rows from version 1, and new rows for `queries` would exclude other examples of `pool`."""
    if _has_version_1_rows(stage) and (missed_ids := _find_missed_copies(pool, queries)):
        raise ShotcallerError(
            f"{stage.directory.parent} holds an unfinished run of {CAUSE}. The pool has such copies of "
            f"{len(missed_ids):,} of the queries, so the run cannot be resumed: choose another {format_option('out')}."
        )


def report_shown_copies(stage: StageStore, pool: Pool, queries: ExampleStore) -> None:
    """Log a warning if the finished `stage` is from version 1, and has prompts that show a copy of their query."""
    if not _has_version_1_rows(stage) or not (missed_ids := _find_missed_copies(pool, queries)):
        return
    leaked_rows = {
        record["row"]
        for table in stage.read_tables(["row", "demo_ids"])
        for record in table.to_pylist()
        if not missed_ids.get(record["row"], frozenset()).isdisjoint(record["demo_ids"] or ())
    }
    if leaked_rows:
        logger.warning(
            "%s holds a run of %s. The prompts of %d of the queries show such a copy with its answer: "
            "choose another %s to run without them.",
            stage.directory.parent,
            CAUSE,
            len(leaked_rows),
            format_option("out"),
        )


def _has_version_1_rows(stage: StageStore) -> bool:
    return COPY_VERSION_KEY not in stage.manifest.inputs and stage.has_work


def _find_missed_copies(pool: Pool, queries: ExampleStore) -> dict[int, frozenset[ExampleId]]:
    """Return the ids of the copies that version 1 missed, by the index of each of `queries` that has any."""
    mask = CandidateMask(pool)

    @cache
    def find_missed_ids(query_input: str) -> frozenset[ExampleId]:
        copies = pool.fetch_examples(mask.get_excluded_indices(Example(0, query_input)))
        query_words = _split_as_version_1(query_input)
        return frozenset(copy.id for copy in copies if _split_as_version_1(copy.input) != query_words)

    missed_ids = {}
    for index, query in enumerate(queries):
        if not query.error and len(mask.get_excluded_indices(query)) and find_missed_ids(query.input):
            missed_ids[index] = find_missed_ids(query.input)
    return missed_ids


def _split_as_version_1(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).casefold().split()
