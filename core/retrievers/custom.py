"""Loads the retriever that a user supplies as `select`."""

from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.dense import DenseScoreAdapter


class CustomRetriever(DenseScoreAdapter):
    """Runs a user's `Retriever`, which is an object, a class or a `FILE.py:NAME` reference.

    `config.components` has already validated that it has the methods `fit` and `score`.
    """

    def __init__(self, context: RetrieverContext) -> None:
        plugin = context.config.settings.get_plugin("select")
        assert plugin is not None
        super().__init__(plugin.load_instance(), context.pool, plugin)
