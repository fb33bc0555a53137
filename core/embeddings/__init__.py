"""Encodes examples, stores their embeddings, and searches them."""
