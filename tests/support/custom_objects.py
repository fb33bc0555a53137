"""Components as a user would pass them from Python."""

import zlib

import numpy as np


class OverlapRetriever:
    """Scores an example by the number of words that it shares with the query."""

    def fit(self, examples):
        self.word_sets = [set(example.input.split()) for example in examples]

    def score(self, queries):
        return [[len(words & set(query.input.split())) for words in self.word_sets] for query in queries]


def encode_words(texts):
    """Return hashed word counts."""
    vectors = np.zeros((len(texts), 64))
    for index, text in enumerate(texts):
        for word in text.split():
            vectors[index, zlib.crc32(word.encode()) % 64] += 1
    return vectors


def copy_last_answer(selections):
    """Answer with the output of the demonstration next to the query."""
    return [selection.demonstrations[-1]["output"] if selection.demonstrations else "" for selection in selections]
