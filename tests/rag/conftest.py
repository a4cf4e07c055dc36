import pytest

from tests.support.server import Running

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def three(smollm):
    """A generator, an embedder and a reranker in one server."""
    with Running(smollm, embedding_model=EMBEDDER, rerank_model=RERANKER) as server:
        yield server
