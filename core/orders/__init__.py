"""The values of `order` and `criterion`."""
