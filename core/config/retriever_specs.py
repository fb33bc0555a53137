"""Declares what each value of `select` needs, so that no other code has to test a retriever's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RetrieverSpec:
    """The requirements and the cost of one retriever."""

    class_path: str  # "module:Class" in `shotcaller.retrievers`; a string, so that listing retrievers imports none
    embedding_types: tuple[str, ...] = ()  # of the pool, which are stored in the index
    is_trained: bool = False  # on the model's feedback, within `train_budget`
    is_seeded: bool = False  # its result depends on `seed`
    supports_sharding: bool = False  # a job can give each worker one shard of the pool
    reads_grads_settings: bool = False
    scores_prompts: bool = False  # with the model, for every query
    scored_candidate_count: int = 0  # the candidates that the model reads for each query
    seconds_per_pool_row: float = 0.0  # for each query, in a retriever that uses no embeddings
    required_module: tuple[str, str] | None = None  # a module, and the package extra that provides it


def _declare_grads(embedding_type: str) -> RetrieverSpec:
    return RetrieverSpec("grads:GradsRetriever", (embedding_type,), supports_sharding=True, reads_grads_settings=True)


SENTENCES = ("sentences",)

RETRIEVERS = {
    "grads": _declare_grads("grads"),
    "grads-literal": _declare_grads("grads-literal"),
    "answer-aware": RetrieverSpec("answer_aware:AnswerAwareRetriever", ("states", "sentences", "answers")),
    "random": RetrieverSpec("random:RandomRetriever", is_seeded=True),
    "bm25": RetrieverSpec("bm25:Bm25Retriever", seconds_per_pool_row=1e-8),
    "knn": RetrieverSpec("knn:KnnRetriever", SENTENCES),
    "mmr": RetrieverSpec("mmr:MmrRetriever", SENTENCES),
    "dicl": RetrieverSpec("dicl:DiclRetriever", SENTENCES),
    "dpp": RetrieverSpec("dpp:DppRetriever", SENTENCES),
    "cone": RetrieverSpec("cone:ConeRetriever", SENTENCES, scores_prompts=True, scored_candidate_count=30),
    "mod": RetrieverSpec("mod:ModRetriever", SENTENCES, is_trained=True, is_seeded=True),
    "influence": RetrieverSpec("influence:InfluenceRetriever", is_trained=True, is_seeded=True),
    "genicl": RetrieverSpec(
        "genicl:GenIclRetriever",
        SENTENCES,
        is_trained=True,
        is_seeded=True,
        scored_candidate_count=100,
        required_module=("peft", "papers"),
    ),
    "topick": RetrieverSpec("topick:TopickRetriever", SENTENCES, is_trained=True, is_seeded=True),
    "icl-grad": RetrieverSpec("icl_grad:IclGradRetriever", is_trained=True, is_seeded=True),
}

CUSTOM_RETRIEVER = RetrieverSpec("custom:CustomRetriever", seconds_per_pool_row=1e-8)


def get_retriever_spec(select: str) -> RetrieverSpec:
    """Return the spec of `select`, which is the name of a built-in retriever or the label of a user's."""
    return RETRIEVERS.get(select, CUSTOM_RETRIEVER)
