"""A user's retriever and encoder, for use as Python objects or as `FILE.py:NAME`."""

import shutil


class LengthRetriever:
    """Prefers the examples whose input is closest in length to the query."""

    def fit(self, examples):
        self.lengths = [len(example.input) for example in examples]

    def score(self, queries):
        return [[-abs(length - len(query.input)) for length in self.lengths] for query in queries]


length_retriever = LengthRetriever()


def count_letters(texts):
    return [[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz "] for text in texts]


def write_plugin_file(directory):
    """Copy this module to `directory`, and return the path of the copy."""
    return shutil.copyfile(__file__, directory / "user_components.py")
