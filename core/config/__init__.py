"""Settings, their files, and the configuration that results from resolving their defaults."""
