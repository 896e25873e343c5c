"""How quick the viewer's page is at 10,000 events. Set REACTOR_TEST_CHROMIUM to the browser's path."""

import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from reactor_handlers.logs import replay
from reactor_handlers.viewer import render
from tests.browser import launch
from tests.handlers.viewer.journals import long_run, record

# Each figure is the milliseconds of script and layout that one action takes.
MEASURE = """([keys, queries]) => {
    const timed = (act) => {
        const began = performance.now();
        act();
        document.body.offsetHeight;
        return performance.now() - began;
    };
    const search = document.querySelector("#search");
    return [
        keys.map((key) => timed(() => dispatchEvent(new KeyboardEvent("keydown", { key })))),
        queries.map((value) => timed(() => Object.assign(search, { value }).oninput())),
    ];
}"""


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = replay(record(long_run, Path(folder, "long.jsonl")), steps=True)
        began = time.perf_counter()
        size = (file := Path(folder, "page.html")).write_text(render(report), encoding="utf-8")
        seconds = time.perf_counter() - began
        print(f"render: {seconds:.2f} s for {report.only().events:,} events, {size / 1e6:.1f} MB")
        page = launch(playwright).new_page(viewport={"width": 1440, "height": 900})
        began = time.perf_counter()
        page.goto(file.as_uri())
        print(f"open: {time.perf_counter() - began:.2f} s")
        queries = [word[:length] for word in ("needle", "page 32") for length in range(1, len(word) + 1)]
        measured = page.evaluate(MEASURE, [["ArrowLeft"] * 100, queries])
        for name, times in zip(("step", "search"), measured, strict=True):
            print(f"{name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    main()
