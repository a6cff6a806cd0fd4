"""A set that forgets what was added longest ago."""

from collections import OrderedDict
from collections.abc import Iterator, MutableSet
from typing import TypeVar

T = TypeVar("T")


class Recent(MutableSet[T]):
    """A set of bounded size."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: OrderedDict[T, None] = OrderedDict()

    def __contains__(self, value: object) -> bool:
        return value in self._items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, value: T) -> None:
        self._items[value] = None
        self._items.move_to_end(value)
        if len(self._items) > self._most:
            self._items.popitem(last=False)

    def discard(self, value: T) -> None:
        self._items.pop(value, None)
