"""The retrievers, one module for each value of `select`. `config.retriever_specs` lists them."""
