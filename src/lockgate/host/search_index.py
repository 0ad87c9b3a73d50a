"""Ranking tools against a few words: Tantivy's BM25, blended with embeddings where there are any.

- A query is only words. No character in it is syntax.
- An index holds no policy. It names tools by position, and asks its caller which are allowed.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tantivy
from msgspec import Struct

from lockgate.protocol.wire import Json, as_list, as_object

if TYPE_CHECKING:
    from lockgate.host.search_vectors import Vectors

# Chosen on the tuning half of benchmarks/search_queries.tsv.
_WEIGHTS = {"name": 0.3, "text": 1.0, "instructions": 0.2}
_MEANING = 0.85  # The embeddings' share of a blended score.
_CANDIDATES = 50  # From each ranking, for the blend.
_TEXT_CHARACTERS = 4096  # Of a field. Past that a description only dilutes itself.
_QUERY_WORDS = 32

_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z][a-z])")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ANALYZER = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    .filter(tantivy.Filter.remove_long(64))
    .filter(tantivy.Filter.lowercase())
    .filter(tantivy.Filter.ascii_fold())
    .filter(tantivy.Filter.stopword("english"))
    .filter(tantivy.Filter.stemmer("english"))
    .build()
)


class Searchable(Struct, frozen=True):
    definition: Json  # As the caller would see it, under its exported name.
    instructions: str = ""  # Its server's.

    def fields(self) -> dict[str, str]:
        tool = self.definition
        titles = (tool.get("title"), (tool.get("annotations") or {}).get("title"))
        name = _joined(_words_of(tool["name"]), *titles)
        text = _joined(name, tool.get("description"), *_parameters(tool.get("inputSchema")))
        return {"name": name, "text": text, "instructions": _joined(self.instructions)}

    def summary(self) -> str:
        """What is embedded."""
        return _joined(_words_of(self.definition["name"]) + ":", self.definition.get("description"))


class Index:
    def __init__(self, tools: Sequence[Searchable]) -> None:
        builder = tantivy.SchemaBuilder().add_unsigned_field("position", fast=True)
        for name in _WEIGHTS:
            builder.add_text_field(name, tokenizer_name="words", index_option="freq")
        self._schema = builder.build()
        index = tantivy.Index(self._schema)
        index.config_reader("manual")
        index.register_tokenizer("words", _ANALYZER)
        writer = index.writer(num_threads=1)  # One thread keeps the order, which breaks ties.
        for position, tool in enumerate(tools):
            document = tantivy.Document(**tool.fields())
            document.add_unsigned("position", position)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()
        self.vectors: Vectors | None = None  # Of the same tools' summaries, once they are made.

    def search(
        self, query: str, limit: int, allowed: Callable[[int], bool] = lambda _: True
    ) -> list[int]:
        """The positions of the best allowed matches, best first."""
        query, count = _joined(query), max(limit, _CANDIDATES)
        matches = (match for match in self._by_words(query, count) if allowed(match[0]))
        scores = dict(itertools.islice(matches, count))
        if self.vectors:
            best = max(scores.values(), default=1)
            cosines, order = self.vectors.compare(query)
            scores = {
                at: _MEANING * float(cosines[at]) + (1 - _MEANING) * scores.get(at, 0) / best
                for at in (*scores, *itertools.islice(filter(allowed, order), count))
            }
        return sorted(scores, key=lambda position: (-scores[position], position))[:limit]

    def _by_words(self, query: str, count: int) -> Iterator[tuple[int, float]]:
        """Every match with its score, best first. The first `count` are cheap."""
        # Both spellings: "GitHub" is one word in a name, and "pullNumber" two.
        words = list(dict.fromkeys(_ANALYZER.analyze(f"{query} {_words_of(query)}")))
        clauses = [
            (
                tantivy.Occur.Should,
                tantivy.Query.boost_query(
                    tantivy.Query.term_query(self._schema, field, word, "freq"), weight
                ),
            )
            for word in words[:_QUERY_WORDS]
            for field, weight in _WEIGHTS.items()
        ]
        wanted, done = tantivy.Query.boolean_query(clauses), 0
        while hits := self._searcher.search(wanted, count, count=False, offset=done).hits:
            places: list[Any] = self._searcher.fast_field_values("position", [at for _, at in hits])
            yield from zip(places, (score for score, _ in hits), strict=True)
            done, count = done + count, count * 16


def _words_of(identifier: str) -> str:
    return _HUMP.sub(" ", identifier).replace("_", " ").replace("-", " ")


def _joined(*parts: Any) -> str:
    text = " ".join(part[:_TEXT_CHARACTERS] for part in parts if type(part) is str)
    return _SURROGATE.sub(" ", text[:_TEXT_CHARACTERS])  # Rust takes only whole characters.


def _parameters(schema: Any) -> Iterator[Any]:
    for name, property in as_object(as_object(schema).get("properties")).items():
        yield _words_of(name)
        if type(property) is dict:
            yield property.get("description")
            yield from as_list(property.get("enum"))
