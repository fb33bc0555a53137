"""The prefix-tree engine, which runs a language model on many token sequences and reads a few positions of each."""
