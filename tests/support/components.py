"""A user's file with a retriever, an encoder, a generator and a grader."""

from support.data import WORDS

SOURCE = f"""
WORDS = {WORDS!r}


class ShortestFirst:
    def fit(self, examples):
        self.scores = [-len(example.input) for example in examples]

    def score(self, queries):
        return [self.scores for _ in queries]


def count_words(texts):
    return [[text.split().count(word) + 0.01 * index for index, word in enumerate(WORDS)] for text in texts]


def copy_last_answer(selections):
    return [selection.records[-1]["output"] for selection in selections]


def score_first_letter(output, row):
    return output[0] == row["output"][0]
"""


def write_components(directory):
    """Write the file, and return its path and the flags of a comparison that uses all its components."""
    path = directory / "components.py"
    path.write_text(SOURCE)
    return path, {
        "select": f"knn,{path}:ShortestFirst",
        "encoder": f"{path}:count_words",
        "generator": f"{path}:copy_last_answer",
        "grader": f"{path}:score_first_letter",
    }
