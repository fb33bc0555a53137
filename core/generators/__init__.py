"""Generators, which turn prompts into outputs: local models, OpenAI-compatible servers and users' functions."""
