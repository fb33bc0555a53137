"""Runs stages of work in resumable partitions, and stores their output."""
