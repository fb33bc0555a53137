"""Compares the data structures that scale to large pools with simple reference implementations."""

import pickle
import random

import numpy as np
import pytest

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.data.example import Example
from shotcaller.data.near_duplicates import MinHashSignatures, extract_shingles, is_near_duplicate
from shotcaller.data.store import ExampleStore, mark_duplicates
from shotcaller.storage import Location


@pytest.mark.parametrize("seed", range(10))
def test_mark_duplicates_equals_a_linear_search(seed):
    rng = random.Random(seed)
    hashes = [b"".join(rng.choices([bytes(4), b"abcd", b"\xff" * 4], k=4)) for _ in range(rng.randint(1, 60))]
    expected = [content_hash in hashes[:index] for index, content_hash in enumerate(hashes)]
    assert mark_duplicates(np.array(hashes, "S16")).tolist() == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_store_and_its_unpickled_copy_fetch_any_examples(seed, tmp_path):
    rng = random.Random(seed)

    def draw_text():
        return "".join(rng.choices('a"\\,]\n\x00é中😀\u2028', k=rng.randint(0, 9)))

    examples = [
        Example(f"{index} {draw_text()}", draw_text(), rng.choice([None, draw_text()]), draw_text())
        for index in range(40)
    ]
    store = ExampleStore(examples, "rows")
    indices = rng.choices(range(40), k=rng.randint(0, 60))
    unpickled_store = pickle.loads(pickle.dumps(store.make_portable(Location.parse(tmp_path / "rows"))))
    expected = [examples[index] for index in indices]
    assert store.fetch_examples(indices) == unpickled_store.fetch_examples(indices) == expected


def test_generated_ids_do_not_collide_with_real_ones():
    examples = [Example(None, error="broken"), Example(-1), Example(None, error="broken"), Example("-3")]
    assert [example.id for example in ExampleStore(examples, "rows")] == ["-2", "-1", "-4", "-3"]


def test_minhash_finds_the_near_duplicates_that_comparing_all_pairs_finds():
    rng = random.Random(0)
    word_lists = [["".join(rng.choices("abcdéfg我", k=4)) for _ in range(rng.randint(1, 30))] for _ in range(300)]
    edited_texts = [
        " ".join(word if rng.random() < 0.9 else "other" for word in words).upper() + "?" for words in word_lists
    ]
    pool_texts = [" ".join(words) for words in word_lists[:200]] + ["", "a"]
    pool_shingles = [extract_shingles(text) for text in pool_texts]
    expected = np.array(
        [
            any(is_near_duplicate(shingles, other_shingles) for other_shingles in pool_shingles)
            for shingles in map(extract_shingles, edited_texts)
        ]
    )
    pool_signatures = [MinHashSignatures(pool_texts[:70]), MinHashSignatures(pool_texts[70:])]
    actual = MinHashSignatures(edited_texts).mark_near_duplicates(pool_signatures)
    assert not (actual & ~expected).any()
    assert 100 < 0.98 * expected.sum() <= actual.sum() < 200


def test_conflicts_are_counted_within_a_group():
    rows = [("a", "1", "x"), ("A ", "2", "x"), ("a", "3", "y"), ("b", "1", "x"), ("B", "1", "x")]
    records = [{"input": text, "output": output, "team": team} for text, output, team in rows]
    assert read_pool(records, Settings(group="team")).count_conflicts() == 2
    assert read_pool(records, Settings()).count_conflicts() == 3
