"""Which pages hold which token prefixes, so that a new sequence need not compute them again."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np


def token_ids(tokens: Any) -> Any:
    """As int64, from a list, an array or a tensor."""
    try:
        ids = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    except (RuntimeError, TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise TypeError("PagedKVCache: tokens needs to be one list of integers")
    return ids.astype(np.int64)


def page_digests(tokens: Any, page_size: int) -> Iterator[bytes]:
    """For each whole page, a digest of all the tokens up to its end, as its keys depend on them all."""
    so_far = hashlib.sha256()
    for end in range(page_size, len(tokens) + 1, page_size):
        so_far.update(tokens[end - page_size : end].tobytes())
        yield so_far.digest()


class KnownPages:
    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        # The known pages that no sequence owns, from the one that was given back first.
        self.idle: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, page: int) -> bool:
        return page in self._digests

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def add(self, digest: bytes, page: int) -> None:
        """If another page already holds these tokens, that one stays."""
        if digest not in self._pages and page not in self._digests:
            self._pages[digest], self._digests[page] = page, digest

    def forget(self, page: int) -> None:
        if page in self._digests:
            del self._pages[self._digests.pop(page)]

    def evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        self.forget(page)
        return page
