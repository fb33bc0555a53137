"""The command line, and the resumable jobs that it runs on the local executor or on Ray."""
