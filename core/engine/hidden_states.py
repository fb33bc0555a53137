"""The specification of the hidden state that serves as a sequence's embedding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HiddenStateSpec:
    """Which hidden states of a model to read, and how to pool them into one vector.

    `location` is "attention" for the normalised input of the attention of `layer`, or "output" for the state after
    `layer`. `pooling` is "last" for the last token, "mean" for the mean of all tokens but the first, whose state is an
    outlier, or "mean and last" for the concatenation of both.
    """

    location: str
    layer: int
    pooling: str

    def to_dict(self) -> dict[str, str | int]:
        """Return the stored form. It is hashed into the key of an embedding index, so its keys must never change."""
        return {"place": self.location, "layer": self.layer, "pooling": self.pooling}
