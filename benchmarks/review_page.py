"""Load time and key latency of a full review page in Chromium: python benchmarks/review_page.py [PHOTOGRAPH]

The page has 5,000 suspects of 1,000 classes. Each preview is a different 224×224 crop of the photograph.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib import cbook
from measuring import generate_predictions, print_row
from PIL import Image
from playwright.sync_api import CDPSession, Page, sync_playwright

from cj_lightning import audit

type Timing = tuple[float, float]  # milliseconds of wall time, and of CPU time on the page's main thread

SUSPECT_COUNT, CLASS_COUNT, CROP_SIZE = 5000, 1000, 224
LOAD_COUNT, KEY_COUNT = 3, 20
# Both resolve to milliseconds, after the next frame is painted.
TIME_SINCE_NAVIGATION = (
    "new Promise((resolve) => requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))"
)
START_KEY_TIMER = """() => {
    window.latency = new Promise((resolve) => addEventListener("keydown", ({ timeStamp }) =>
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp))), { once: true }));
}"""


def write_page(path: Path, photograph: Image.Image) -> None:
    def crop_photograph(sample_id: int) -> Image.Image:
        left, top = np.random.default_rng(sample_id).integers(np.subtract(photograph.size, CROP_SIZE)).tolist()
        return photograph.crop((left, top, left + CROP_SIZE, top + CROP_SIZE))

    report = audit(*generate_predictions(30_000, CLASS_COUNT), budget=SUSPECT_COUNT)
    report.write_review(path, preview=crop_photograph)


def get_cpu_time(session: CDPSession) -> float:
    """Return the milliseconds that the page's main thread has run since it was loaded."""
    metrics = session.send("Performance.getMetrics")["metrics"]
    return 1000 * next(float(each["value"]) for each in metrics if each["name"] == "TaskDuration")


def measure_load(page: Page, session: CDPSession, path: Path) -> Timing:
    page.goto("about:blank")
    page.goto(path.as_uri(), timeout=120_000)
    return page.evaluate(TIME_SINCE_NAVIGATION), get_cpu_time(session)


def measure_key(page: Page, session: CDPSession, key: str) -> Timing:
    if page.is_visible("#accept-page"):
        page.wait_for_selector("#accept-page[aria-disabled=false]")
    page.evaluate(START_KEY_TIMER)
    start = get_cpu_time(session)
    page.keyboard.press(key)
    return page.evaluate("latency"), get_cpu_time(session) - start


def print_times(name: str, timings: list[Timing]) -> None:
    print_row([name, *(f"{statistics.median(column):,.0f} ms" for column in zip(*timings, strict=True))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photograph = Image.open(parser.parse_args().photograph).convert("RGB")
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        path, start = Path(directory, "review.html"), time.perf_counter()
        write_page(path, photograph)
        print(f"Audited and wrote {path.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - start:.0f} s")
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        print_row(["Action", "Median time", "Median CPU time"], header=True)
        print_times("Open", [measure_load(page, session, path) for _ in range(LOAD_COUNT)])
        print_times("Accept one", [measure_key(page, session, "a") for _ in range(KEY_COUNT)])
        page.keyboard.press("g")
        print_times("Accept a grid", [measure_key(page, session, "a") for _ in range(KEY_COUNT)])
        page.keyboard.press("o")
        print_times("Accept one, after those", [measure_key(page, session, "a") for _ in range(KEY_COUNT)])


if __name__ == "__main__":
    main()
