"""Reads files and tables into examples, and examples into a pool.

A *record* is a user's row as its source holds it. An *example* is the text that a column mapping extracts from it.

The error message of an invalid record is stored with its example, and the digests of pools and queries cover it.
Rewording one therefore stops a stored run over such a record from resuming.
"""
