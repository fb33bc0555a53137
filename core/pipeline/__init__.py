"""The path from a query to its prompt. `pipeline.py` connects the steps."""
