"""An immutable sequence that snapshots share: appending to the newest copies nothing."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


class View(Sequence[T]):
    """A read-only sequence: `head`, then `items[start:stop]`. It compares equal to a list like it."""

    __slots__ = ("_head", "_items", "_start", "_stop")

    def __init__(self, items: list[T], start: int, stop: int, head: tuple[T, ...] = ()) -> None:
        self._items, self._start, self._stop, self._head = items, start, stop, head

    def __len__(self) -> int:
        return len(self._head) + self._stop - self._start

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            start, stop, stride = index.indices(len(self))
            if self._head or stride != 1:
                return [self[each] for each in range(start, stop, stride)]
            return self._items[self._start + start : self._start + stop]
        head = len(self._head)
        index = range(head + self._stop - self._start)[index]
        return self._head[index] if index < head else self._items[self._start + index - head]

    def __iter__(self) -> Iterator[T]:
        return itertools.chain(self._head, map(self._items.__getitem__, range(self._start, self._stop)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View | list | tuple) and list(self) == list(other)

    def __add__(self, other: Iterable[T]) -> list[T]:
        return [*self, *other]

    def __repr__(self) -> str:
        return repr(list(self))


class SharedList(View[T]):
    """A `View` that can be extended, and whose items can be found by key."""

    __slots__ = ("_keys",)

    def __init__(self, items: list[T] | None = None, keys: dict[Any, int] | None = None, stop: int = 0):
        self._items, self._keys = [] if items is None else items, {} if keys is None else keys
        self._start, self._stop, self._head = 0, stop, ()

    def __len__(self) -> int:
        return self._stop

    def add(self, item: T, keys: Iterable[Hashable] = ()) -> "SharedList[T]":
        items, known, stop = self._items, self._keys, self._stop
        if len(items) != stop:  # Another snapshot has grown from this one, so this is a branch.
            items, known = items[:stop], {key: index for key, index in known.items() if index < stop}
        items.append(item)
        for key in keys:
            known.setdefault(key, stop)
        return SharedList(items, known, stop + 1)

    def find(self, key: Hashable) -> T | None:
        index = self._keys.get(key, self._stop)
        return self._items[index] if index < self._stop else None

    def overwrite(self, start: int, stop: int, stand_in: Callable[[T], T]) -> None:
        """Change items in place, for every snapshot that shares them. Only a replay that only checks may."""
        self._items[start:stop] = map(stand_in, self._items[start:stop])

    def upto(self, stop: int) -> "SharedList[T]":
        return SharedList(self._items, self._keys, min(stop, self._stop))

    def view(self, start: int, head: tuple[T, ...] = ()) -> View[T]:
        return View(self._items, start, self._stop, head)
