"""An engine replays a workflow's history, so a `Run` must answer it as the release that began it did.

`runs-v1.jsonl` holds every call that an engine made on some runs of that release, and the orders that it got.
"""

import json
from pathlib import Path

from reactor.worker import Run


def test_the_runs_of_version_1_give_the_same_orders_in_the_same_sequence():
    lines = Path(__file__).with_name("runs-v1.jsonl").read_text(encoding="utf-8").splitlines()
    orders, profile = 0, None
    for number, made in enumerate(map(json.loads, lines), 1):
        if made["call"] == "open":
            records = [record.encode() for record in made["records"]]
            profile = made.get("profile", profile)  # A run that takes over has the same.
            run = Run("s", records, profile.encode(), made["now"], made["handed_over_at"])
        elif made["call"] == "post":
            run.post(made["request"].encode(), made["now"])
        elif made["call"] == "finish":
            outcome = f'{{"profile":{profile}}}' if made["outcome"] == "written" else made["outcome"]
            run.finish(made["key"], outcome and outcome.encode(), made["now"])
        else:
            run.winding_down = made["winding_down"]
            start, cancel = run.advance(made["now"])
            given = [order.key for order in start], cancel, run.deadline
            assert given == (made["start"], made["cancel"], made["deadline"]), f"line {number}"
            orders += len(start)
    assert orders > 100
