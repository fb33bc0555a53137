"""Adapters for other libraries. Each adapter module needs the extra of the same name, except `ray_data`."""
