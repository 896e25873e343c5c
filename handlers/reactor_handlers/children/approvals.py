"""Where the approvals of a plain machine's children wait, since a machine has no session to list them in."""

import dataclasses

import anyio

from reactor import Approval, Deny, did_you_mean


@dataclasses.dataclass
class _Question:
    approval: Approval
    answered: anyio.Event
    answer: Deny | bool = False


class Approvals:
    """An approver that holds each approval until the host answers it. One can serve many runs.

    It stores nothing: a waiting approval is in the child's journal, and is listed again, under the same id,
    when the run is reopened. An id starts with its run's id.
    """

    def __init__(self) -> None:
        self._questions: dict[str, _Question] = {}
        self._arrival: anyio.Event | None = None

    @property
    def waiting(self) -> list[Approval]:
        """The calls that wait for `approve` or `deny`, oldest first."""
        return [each.approval for each in self._questions.values() if not each.answered.is_set()]

    async def next(self) -> Approval:
        """The oldest approval that waits, once there is one."""
        while not self.waiting:
            self._arrival = self._arrival or anyio.Event()
            await self._arrival.wait()
        return self.waiting[0]

    async def approve(self, id: str) -> None:
        """Let a call run. Raises `LookupError` if none that waits has this id."""
        await self._answer(id, True)

    async def deny(self, id: str, reason: str = "The user did not approve this call.") -> None:
        """Give a call a `denied` result. Raises `LookupError` if none that waits has this id."""
        await self._answer(id, Deny(reason))

    async def __call__(self, approval: Approval) -> Deny | bool:
        question = self._questions[approval.id] = _Question(approval, anyio.Event())
        if self._arrival:
            self._arrival.set()
            self._arrival = None
        try:
            await question.answered.wait()
        finally:
            if self._questions.get(approval.id) is question:
                del self._questions[approval.id]
        return question.answer

    async def _answer(self, id: str, answer: Deny | bool) -> None:
        question = self._questions.get(id)
        if question is None or question.answered.is_set():
            raise LookupError(
                f"no approval {id!r} is waiting{did_you_mean(id, [a.id for a in self.waiting])}"
            )
        question.answer = answer
        question.answered.set()
        await anyio.lowlevel.checkpoint()
