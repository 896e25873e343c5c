"""A fault in the scheduler, and a conversation that shows it under every shell."""

import anyio

from reactor import Deny, before
from reactor.core.scheduler import Scheduler
from tests.worker.cases import Case, stop, when


def take_an_event_whose_hook_was_cut_short(monkeypatch):
    def without_a_verdict(self, envelope):
        can_deny, self.policy.can_deny = self.policy.can_deny, lambda event: False
        cut_short(self, envelope)
        self.policy.can_deny = can_deny

    cut_short = Scheduler._cut_before_hooks_short
    monkeypatch.setattr(Scheduler, "_cut_before_hooks_short", without_a_verdict)


def slow_censor(world):
    @before(event="user_message")
    async def censor(t):
        if not world.signs["hook"].is_set():
            world.signs["hook"].set()
            await anyio.sleep_forever()
        return Deny("off topic")

    return {"hooks": [censor]}


# Stop lands while the hook waits. The message must meet the hook again, and so never enter.
STOP_DURING_A_DENIAL = Case([], slow_censor, when("hook", stop))
