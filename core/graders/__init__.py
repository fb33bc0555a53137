"""Graders, which extract an answer from the output of a model and compare it with the gold answer."""
