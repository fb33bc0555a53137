"""The values of `criterion`. `pipeline.costs` computes those that use the model."""

# A bound grades the answer to every permutation, and keeps the one with the highest or the lowest score.
BOUNDS = {"ideal": max, "dumb": min}
LABEL_CRITERIA = ("vote", "mdl")  # they need the likelihood of each label
CRITERIA = ("entropy", *LABEL_CRITERIA, "cone", *BOUNDS)
