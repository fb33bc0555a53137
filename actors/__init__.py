"""The Ray actors that run stages, and the workers of the stages that process queries."""
