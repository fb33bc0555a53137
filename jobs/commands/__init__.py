"""One module for each command.

A command module defines `add_arguments(parser)` and `run_command(arguments)`. Its top level imports nothing heavy, so
that `--help` and usage errors are fast.
"""
