"""The help articles: Markdown files directly inside one folder, and nothing else on the disk."""

import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 200_000
_SLUG = re.compile(r"[a-z0-9][a-z0-9-]{0,63}")
_WORD = re.compile(r"\w{3,}")


@dataclass(frozen=True)
class Article:
    slug: str
    text: str

    @property
    def uri(self) -> str:
        return f"docs://{self.slug}"

    @property
    def title(self) -> str:
        return self.text.lstrip("# \r\n").partition("\n")[0].strip()[:100]


def read(folder: Path, slug: str) -> Article | None:
    if not _SLUG.fullmatch(slug):  # No dot or slash, and so no way out of the folder.
        return None
    path = folder / f"{slug}.md"
    try:
        seen = path.lstat()
        if not stat.S_ISREG(seen.st_mode):
            return None
        with path.open("rb") as file:
            if not os.path.samestat(seen, os.fstat(file.fileno())):  # Swapped for a link since.
                return None
            data = file.read(MAX_BYTES + 1)
    except OSError:
        return None
    return Article(slug, data.decode("utf-8-sig", "replace")) if len(data) <= MAX_BYTES else None


def read_all(folder: Path) -> list[Article]:
    found = (read(folder, path.stem) for path in sorted(folder.glob("*.md")))
    return [article for article in found if article]


def search(folder: Path, words: str) -> list[Article]:
    """The articles that hold any of the words, best first. A word in the title counts double."""
    wanted = set(_WORD.findall(words.casefold()))

    def score(article: Article) -> int:
        texts = (article.title.casefold(), article.text.casefold())
        return sum(word in text for word in wanted for text in texts)

    return sorted(filter(score, read_all(folder)), key=score, reverse=True)
