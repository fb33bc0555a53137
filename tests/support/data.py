"""Seeded synthetic data."""

import csv
import random

import numpy as np

WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "glass", "north", "seven", "bread", "lamp", "green"]


def make_records(count, seed=0, labels=("red", "blue", "grey")):
    """Return `count` records with distinct inputs and random labels."""
    generator = random.Random(seed)
    texts = set()
    while len(texts) < count:
        texts.add(" ".join(generator.choices(WORDS, k=generator.randint(3, 7))))
    return [{"input": text, "output": generator.choice(labels)} for text in generator.sample(sorted(texts), count)]


def make_inputs(count, seed=99):
    return [record["input"] for record in make_records(count, seed)]


def convert_pairs(*pairs):
    """Return a record for each (input, output) pair."""
    return [{"input": input_text, "output": output} for input_text, output in pairs]


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return str(path)


def make_token_tree(seed, count=24, vocabulary_size=100):
    """Return token sequences that extend, repeat, truncate and branch from one another."""
    generator = np.random.default_rng(seed)
    sequences = [generator.integers(0, vocabulary_size, 1)]
    while len(sequences) < count:
        parent = sequences[generator.integers(len(sequences))]
        prefix = parent[: generator.choice([len(parent), generator.integers(len(parent) + 1)])]
        suffix = generator.integers(0, vocabulary_size, generator.choice([0, 1, 5, 30]))
        if len(prefix) + len(suffix):
            sequences.append(np.concatenate([prefix, suffix]))
    return [sequence.astype(np.int32) for sequence in sequences]
