"""Converts examples and queries into prompt text, chat messages and token ids."""
