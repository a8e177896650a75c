"""The routes of embedding models and rerankers, over engines in this process."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deployments.frontend.pooling import processors
from deployments.ingress.registry import ModelRegistry
from tests.support import local_api, reference, tiny_pooling
from tests.support.servers import metric

TEXTS, PAIRS = tiny_pooling.TEXTS, tiny_pooling.PAIRS
VECTORS = np.array(reference.POOLING_CASES["bert"]["vectors"])
SCORES = reference.POOLING_CASES["bert_reranker"]["scores"]
QUERY, DOCUMENTS = PAIRS[0][0], [document for _, document in PAIRS[:5]]
BOS, EOS = 256, 257


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_pooling.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedder(folder):
    with local_api.serving(folder, quantization="q0f32") as api:
        yield api


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with local_api.serving(
        tiny_pooling.bert_reranker(tmp_path_factory.mktemp("reranker")), quantization="q0f32"
    ) as api:
        yield api


def embed(api, given, **fields):
    response = api.post("/v1/embeddings", {"input": given} | fields)
    assert response.ok, response.text
    return [each["embedding"] for each in response.json()["data"]]


def refusal(api, path, **body):
    response = api.post(path, body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_openais_client(embedder):
    reply = embedder.client.embeddings.create(model="any", input=TEXTS[:-1])  # it asks for base64
    np.testing.assert_allclose([each.embedding for each in reply.data], VECTORS[:-1], atol=1e-5)
    assert [each.index for each in reply.data] == list(range(6))
    tokens = sum(len(text.replace("<pad>", "p").encode()) + 2 for text in TEXTS[:-1])
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens


def test_every_form_of_input_and_encoding_gives_the_same_bits(embedder):
    (vector,) = embed(embedder, "word")
    ids = [*b"word"]
    assert embed(embedder, [BOS, *ids, EOS]) == embed(embedder, [ids], add_special_tokens=True) == [vector]
    assert embed(embedder, [[BOS, *ids, EOS]] * 2, add_special_tokens=False) == [vector] * 2
    (encoded,) = embed(embedder, ["word"], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == vector
    assert embedder.post("/embeddings/", {"input": "word"}).json()["data"][0]["embedding"] == vector


def test_dimensions_are_cut_before_normalizing(embedder):
    (short,) = embed(embedder, "word", dimensions=10)
    np.testing.assert_allclose(short, VECTORS[3, :10] / np.linalg.norm(VECTORS[3, :10]), atol=1e-5)
    (raw,) = embed(embedder, "word", use_activation=False)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), VECTORS[3], atol=1e-5)


def test_the_other_names_of_fields(embedder, reranker):
    expected = embed(embedder, "word", dimensions=10, use_activation=False)
    assert embed(embedder, "word", output_dimension=10, normalize=False, use_activation=None) == expected
    cohere = {"texts": ["word"], "dimensions": 10, "normalize": False}
    assert embedder.post("/v1/embed", cohere).json()["embeddings"] == expected
    (result,) = reranker.post("/v1/rerank", {"query": QUERY, "documents": "word", "activation": False}).json()[
        "results"
    ]
    assert 1 / (1 + np.exp(-result["relevance_score"])) == pytest.approx(SCORES[3], abs=1e-5)
    assert "given twice" in refusal(reranker, "/v1/score", text_1="a", queries="b", documents="c")["message"]


def test_the_folders_prompts(embedder):
    query, passage, bare = embed(embedder, ["query: word", "passage: word", "word"])
    assert embed(embedder, "word", prompt_name="query") == embed(embedder, "word", input_type="query") == [query]
    assert embed(embedder, "word", input_type="document") == [passage]
    assert embed(embedder, "word", input_type="clustering") == [bare]
    cohere = {"texts": ["word"], "input_type": "search_query"}
    assert embedder.post("/v2/embed", cohere).json()["embeddings"] == {"float": [query]}
    assert embedder.post("/v1/embed", cohere).json()["embeddings"] == [query]


def test_a_long_input_is_refused_with_its_index_unless_it_may_be_cut(embedder):
    error = refusal(embedder, "/v1/embeddings", input=TEXTS)
    assert (error["param"], error["code"]) == ("input[6]", "context_length_exceeded")
    assert "200 tokens. input[6] has 632 tokens" in error["message"]
    for asked in ({"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 9999}, {"truncate": True}):
        np.testing.assert_allclose(embed(embedder, TEXTS, **asked), VECTORS, atol=1e-5)
    assert embed(embedder, "wordplay", truncate_prompt_tokens=6) == embed(embedder, "word")
    assert embed(embedder, "password", truncate_prompt_tokens=6, truncation_side="left") == embed(embedder, "word")
    assert len(embed(embedder, "a" * 198)) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input"),
        ({"input": []}, "at least 1"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": ["a", [1]]}, "valid string"),
        ({"input": [True]}, "valid integer"),
        ({"input": [[BOS, EOS], [9906, 1917]]}, "input[1] lacks this model's special tokens"),
        ({"input": [[9906, 1917]]}, "OpenAIEmbeddings, set check_embedding_ctx_length=False"),
        ({"input": [BOS, 2**70, EOS]}, "outside the vocabulary"),
        ({"input": [BOS, -1, EOS]}, "outside the vocabulary"),
        ({"input": [BOS, EOS], "prompt_name": "query"}, "not before token ids"),
        ({"input": ["a", ""], "add_special_tokens": False}, "input[1] has no tokens"),
        ({"input": "a" * 1_000_001, "truncate": True}, "1000000 characters"),
        ({"input": "a", "dimensions": 97}, "at most 96 dimensions"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "prompt_name": "title"}, "These are: query, passage"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "task": "retrieval.query"}, "task"),
        ({"input": "a", "truncate": True, "truncation_direction": "Left"}, "truncation_direction"),
        ({"input": "a", "stream": True}, "stream"),
    ],
)
def test_bad_requests(embedder, body, message):
    assert message in refusal(embedder, "/v1/embeddings", **body)["message"]


def test_the_limit_on_a_requests_tokens(embedder, monkeypatch):
    monkeypatch.setattr(processors, "MAX_TOKENS", 30)
    assert len(embed(embedder, ["a"] * 10)) == 10
    assert "30 tokens in all" in refusal(embedder, "/v1/embeddings", input=["a"] * 11)["message"]


def test_large_requests_side_by_side_keep_their_order_and_are_counted(embedder):
    texts = [f"text {number} " * (number % 7) + str(number) for number in range(150)]
    before = sum(metric(embedder.get("/metrics"), "shardserve_prompt_tokens_total"))
    with ThreadPoolExecutor() as pool:
        forwards, backwards = pool.map(lambda each: embed(embedder, each), [texts, texts[::-1]])
    counted = sum(metric(embedder.get("/metrics"), "shardserve_prompt_tokens_total")) - before
    assert counted == 2 * sum(len(text) + 2 for text in texts)
    assert forwards == backwards[::-1]
    assert forwards[149] == embed(embedder, texts[149])[0]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank(reranker, path):
    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 3}
    results = reranker.post(path, body).json()["results"]
    best = sorted(range(5), key=lambda index: -SCORES[index])[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(n, DOCUMENTS[n]) for n in best]
    assert [each["relevance_score"] for each in results] == pytest.approx([SCORES[n] for n in best], abs=1e-5)
    assert "document" not in reranker.post(path, body | {"return_documents": False}).json()["results"][0]


def test_score(reranker):
    def scores(**body):
        return [each["score"] for each in reranker.post("/v1/score", body).json()["data"]]

    queries, documents = zip(*PAIRS, strict=True)
    assert scores(text_1=queries, text_2=documents, truncate_prompt_tokens=-1) == pytest.approx(SCORES, abs=1e-5)
    assert scores(queries=QUERY, documents=DOCUMENTS) == pytest.approx(SCORES[:5], abs=1e-5)
    assert scores(queries=QUERY, items="wordplay", max_tokens_per_doc=4) == pytest.approx([SCORES[3]], abs=1e-5)
    (logit,) = scores(queries=QUERY, documents="word", use_activation=False)
    assert 1 / (1 + np.exp(-logit)) == pytest.approx(SCORES[3], abs=1e-5)
    assert "one for each" in refusal(reranker, "/v1/score", text_1=["a", "b"], text_2=["c"] * 3)["message"]
    assert refusal(reranker, "/v1/score", text_1=queries, text_2=documents)["param"] == "documents[5]"


def test_the_wrong_kind_of_model_says_its_kind(embedder, reranker, tiny_model):
    def message(api, path, **body):
        error = refusal(api, path, **body)
        assert error["code"] == "wrong_model_kind"
        return error["message"]

    assert message(embedder, "/v1/chat/completions", messages=local_api.HI).startswith("This model is an embedding")
    assert message(embedder, "/tokenize", messages=local_api.HI).startswith("This model is an embedding")
    assert message(embedder, "/v1/rerank", query="a", documents=["b"]).endswith("The request needs a reranker.")
    assert message(reranker, "/v1/completions", prompt="a").startswith("This model is a reranker")
    assert message(reranker, "/v1/embeddings", input="a").startswith("This model is a reranker")
    with local_api.serving(tiny_model) as generator:
        assert message(generator, "/v1/embeddings", input="a").startswith("This model is a model that generates text")


def test_a_body_without_a_model_goes_to_the_first_of_its_kind(embedder, reranker, monkeypatch):
    first, second = embedder.registry.first, reranker.registry.first
    both = ModelRegistry([first, second])

    def kind_for(path, **body):
        """The second model lives on another loop, so the first answers whichever is chosen."""
        chosen = []

        async def for_body(*arguments):
            chosen.append((await both.for_body(*arguments))[0])
            return first, None

        monkeypatch.setattr(embedder.registry, "for_body", for_body)
        embedder.post(path, body)
        return chosen[0].frontend.inputs.kind

    assert kind_for("/v1/rerank") == kind_for("/v1/score") == "reranking"
    assert kind_for("/v1/rerank", model=first.frontend.name) == kind_for("/v1/completions") == "embedding"
    both = ModelRegistry([second, first])
    assert kind_for("/v1/embeddings") == kind_for("/v2/embed") == "embedding"
