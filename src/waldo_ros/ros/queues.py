"""A queue between two threads that drops its oldest item, so that no backlog can build."""

import threading
from collections import deque
from typing import Generic, TypeVar

Item = TypeVar("Item")


class DropOldestQueue(Generic[Item]):
    def __init__(self, capacity: int) -> None:
        """`capacity` is for each source."""
        self._items: deque[tuple[str, Item]] = deque()
        self._capacity, self._condition = capacity, threading.Condition()
        self.dropped_count = 0

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: Item, source: str = "") -> None:
        with self._condition:
            indices = [index for index, (other, _) in enumerate(self._items) if other == source]
            if len(indices) == self._capacity:
                del self._items[indices[0]]
                self.dropped_count += 1
            self._items.append((source, item))
            self._condition.notify()

    def get(self, timeout: float) -> Item | None:
        with self._condition:
            return self._items.popleft()[1] if self._condition.wait_for(lambda: self._items, timeout) else None
