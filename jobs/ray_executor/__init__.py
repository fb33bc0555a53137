"""Runs stages on Ray: a private instance on this machine, or the cluster that RAY_ADDRESS names."""
