"""A worker's copy of a session, kept up with its journal by stepping only the records that are new."""

from collections import deque
from collections.abc import Sequence

from reactor.agent.pure.conversation import Conversation
from reactor.agent.saved import Recording
from reactor.core import Snapshot, Step

KEPT_STEPS = 64


class Follower:
    def __init__(self, header: bytes, name: str) -> None:
        self.header, self._unread = header, deque([header])
        recording = Recording(iter(self._unread.popleft, None), name=name)
        assert recording.first
        self._steps = iter(recording)
        self.snapshot: Snapshot[Conversation] = recording.first.snapshot
        self._recent: deque[tuple[Snapshot[Conversation], Step[Conversation]]] = deque(maxlen=KEPT_STEPS)

    def catch_up(self, records: Sequence[bytes]) -> None:
        for record in records[self.snapshot.seq + 1 :]:
            self._unread.append(record)
            _, taken = next(self._steps)
            assert taken
            self._recent.append((self.snapshot, taken))
            self.snapshot = taken.snapshot

    def step_to(self, seq: int) -> tuple[Snapshot[Conversation], Step[Conversation]] | None:
        """The step of this record and the snapshot before it, if it is recent."""
        back = self.snapshot.seq - seq
        return self._recent[-1 - back] if 0 <= back < len(self._recent) else None
