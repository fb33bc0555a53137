"""The stages that precede selection: encoding the pool, training retrievers, and choosing a method for `auto`."""

from shotcaller.prepare.preparer import PoolPreparer, PreparedPool, prepare_pool

__all__ = ["PoolPreparer", "PreparedPool", "prepare_pool"]
