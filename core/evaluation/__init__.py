"""Evaluation of selection methods: graded results, several methods on the same queries, `auto`, and statistics."""
