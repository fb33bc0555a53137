"""The options that a study takes in addition to the settings. They are flags, and keys of a recipe."""

from shotcaller.config.fields import OptionModel, option
from shotcaller.errors import ConfigError


class StudyOptions(OptionModel):
    """The options of `shotcaller study`. Their names and values are hashed into the stored work of `masks`."""

    values: str | None = option(None, "the layers, shots or candidates to sweep, such as 0,10,20")
    seeds: int = option(1, "runs of each method that depends on the seed", minimum=1)
    pool_size: int | None = option(None, "use a random sample of this many rows of the pool", minimum=1)
    probes: int = option(8, "random directions from which a Jacobian's norm is estimated", minimum=1)
    text: str | None = option(None, "masks: the text file to train on, such as WikiText-2")
    depth: int = option(4, "theorem, masks: number of layers", minimum=2)
    width: int = option(96, "theorem, masks: embedding size", minimum=4)
    steps: int = option(300, "masks: training steps of 16 sequences", minimum=1)

    def validate_options(self) -> None:
        """Raise `ConfigError` if `values` is not a list of integers."""
        self.parse_values(default=[])

    def parse_values(self, default: list[int]) -> list[int]:
        """Return the distinct integers in `values`, or `default` if it is not set."""
        if not self.values:
            return default
        try:
            return list(dict.fromkeys(int(item) for item in self.values.split(",")))
        except ValueError:
            raise ConfigError("values", f"takes integers separated by commas, got {self.values!r}") from None
