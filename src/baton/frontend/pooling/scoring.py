"""/score and /rerank, with vLLM's, Cohere's and Jina's fields: the requests, and then the replies.

A cross-encoder reads each query and document as one sequence. An embedder reads the queries and
then the documents, each alone, and a pair's score is their cosine.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.openai.common import LAZY_LIST, json_parts
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.pooling.inputs import Input
from baton.frontend.pooling.request import PoolingRequest
from baton.frontend.pooling.results import CompletionUsage, PoolingUsage, PoolingWriter
from baton.frontend.requests import MAX_SEQUENCES, Count, Task, Unsupported, prompt_param

S = TypeVar("S", bound="PairsRequest")


class Document(Struct):
    text: str


_Texts = str | Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_SEQUENCES)]
# The names under which embedders keep their prompts for each side of a pair.
_PROMPT_NAMES = ("query",), ("document", "passage", "corpus")


class _Side(NamedTuple):
    param: str
    texts: list[str]


class PairsRequest(PoolingRequest, kw_only=True):
    task: ClassVar[Task] = "score"
    unsupported: ClassVar[Unsupported] = PoolingRequest.unsupported | {
        "add_special_tokens": [True],
        "instruction": [""],
        "max_chunks_per_doc": [1],
        "rank_fields": [[], ["text"]],
    }

    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    def sides(self) -> tuple[_Side, _Side]:
        """The queries and the documents. There is one query, or one for each document."""
        raise NotImplementedError

    def inputs(self) -> list[str]:
        return [text for side in self.sides() for text in side.texts]

    def admit(self, model: ServedModel) -> AdmittedRequest:
        is_cross_encoder = model.pooling.task == "classify"
        read = self._read_pairs if is_cross_encoder else self._read_apart
        return self.admit_inputs(model, read(model))

    def _read_pairs(self, model: ServedModel) -> list[Input]:
        (queries, documents), reader = self.sides(), self.reader(model)
        prompt = self.prompt_text(model.pooling, queries.texts)
        firsts = reader.read_side(queries.texts, prompt, self.max_tokens_per_query or 0)
        seconds = reader.read_side(documents.texts, "", self.max_tokens_per_doc or 0)
        return [
            reader.join(first, second, prompt_param(documents.param, index, len(seconds)))
            for index, (first, second) in enumerate(zip(itertools.cycle(firsts), seconds))
        ]

    def _read_apart(self, model: ServedModel) -> list[Input]:
        pooling, reader, read = model.pooling, self.reader(model), []
        limits = self.max_tokens_per_query, self.max_tokens_per_doc
        for side, names, limit in zip(self.sides(), _PROMPT_NAMES, limits, strict=True):
            prompt = self.prompt_text(pooling, side.texts)
            if self.prompt_name is None:
                prompt = next(filter(None, map(pooling.prompts.get, names)), prompt)
            read += reader.read(side.texts, side.param, prompt, limit or 0)
        return read


class ScoreRequest(PairsRequest, kw_only=True):
    prefix: ClassVar[str] = "score-"

    # vLLM takes each side under any of these names.
    queries: _Texts | None = None
    text_1: _Texts | None = None
    data_1: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_2: _Texts | None = None
    data_2: _Texts | None = None

    def sides(self) -> tuple[_Side, _Side]:
        queries = self._one_of("queries", "text_1", "data_1")
        documents = self._one_of("documents", "items", "text_2", "data_2")
        if len(queries.texts) not in (1, len(documents.texts)):
            raise RequestError(
                f"{queries.param} has {len(queries.texts)} texts and {documents.param} has "
                f"{len(documents.texts)}; give one query, or one for each document",
                param=queries.param,
            )
        return queries, documents

    def _one_of(self, *names: str) -> _Side:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(f"give exactly one of {', '.join(names)}", param=names[0])
        return _side(given[0], getattr(self, given[0]))

    def writer(self, model: ServedModel, output: OutputProcessor) -> "ScoreWriter":
        return ScoreWriter(model, output, self)


class RerankRequest(PairsRequest, kw_only=True):
    prefix: ClassVar[str] = "rerank-"

    query: str
    documents: _Texts
    top_n: Count | None = None  # 0 means all
    return_documents: bool | None = None

    def sides(self) -> tuple[_Side, _Side]:
        return _side("query", self.query), _side("documents", self.documents)

    def writer(self, model: ServedModel, output: OutputProcessor) -> "RerankWriter":
        return RerankWriter(model, output, self)


def _side(param: str, given: str | list[str | Document]) -> _Side:
    each = [given] if isinstance(given, str) else given
    return _Side(param, [item if isinstance(item, str) else item.text for item in each])


class Score(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class Scores(Struct):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: CompletionUsage
    object: Literal["list"] = "list"


class RankedDocument(Struct):
    index: int  # in the request
    relevance_score: float
    document: Document | UnsetType = UNSET


class Ranking(Struct):
    id: str
    created: int
    model: str
    results: list[RankedDocument]
    usage: PoolingUsage


class _PairsWriter(PoolingWriter[S]):
    def scores(self) -> list[float]:
        """One for each document, in the request's order."""
        if self._model.pooling.task == "classify":
            return [score for [score] in self._class_scores()]
        vectors = self._vectors(self._model.pooling.dimensions, normalize=True)
        queries = list(itertools.islice(vectors, len(self._request.sides()[0].texts)))
        return [float(np.sum(a * b)) for a, b in zip(itertools.cycle(queries), vectors)]


class ScoreWriter(_PairsWriter[ScoreRequest]):
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        reply = Scores(*self._head, LAZY_LIST, CompletionUsage(*self._tokens))
        return json_parts(reply, itertools.starmap(Score, enumerate(self.scores())))


class RerankWriter(_PairsWriter[RerankRequest]):
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        request, scores = self._request, self.scores()
        texts, shown = request.sides()[1].texts, request.return_documents is not False
        order = sorted(range(len(scores)), key=lambda index: -scores[index])  # ties keep theirs
        results = (
            RankedDocument(index, scores[index], Document(texts[index]) if shown else UNSET)
            for index in order[: request.top_n or None]
        )
        return json_parts(Ranking(*self._head, LAZY_LIST, PoolingUsage(*self._tokens)), results)
