"""A bounded cache for what `functools.lru_cache` cannot do: test for a key, or store a value computed elsewhere."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedDict(OrderedDict[Key, Item]):
    """A dict that evicts its oldest entry when it exceeds `max_size`.

    Lookups are those of `dict`, so they run no Python code. Any thread may insert or call `get`; an entry can be
    evicted between `in` and `[]`.
    """

    def __init__(self, max_size: int) -> None:
        super().__init__()
        self.max_size = max_size

    def __setitem__(self, key: Key, item: Item) -> None:
        super().__setitem__(key, item)
        if len(self) > self.max_size:
            with suppress(KeyError):  # another thread cleared the cache
                self.popitem(last=False)
