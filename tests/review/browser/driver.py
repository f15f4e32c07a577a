"""What a reviewer can do and see."""

from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Page

from cj_lightning import Corrections

_NEXT_FRAME = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"


@dataclass
class ReviewPage:
    page: Page
    path: Path

    def open_report(self, report, dataset=None, preview=None):
        """Write and load the report's page, and return its issues."""
        report.write_review(self.path, dataset, preview)
        self.load_page()
        return report.issues

    def load_page(self, fragment=""):
        self.page.goto(self.path.as_uri() + fragment)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def send_keys(self, keys):
        """Dispatch synthetic key events, all within one frame."""
        dispatch = "document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
        self.page.evaluate(f"(keys) => keys.forEach((key) => {dispatch})", list(keys))

    def get_text(self, selector):
        return self.page.inner_text(selector)

    def get_reviewed_count(self):
        return int(self.get_text("#progress-text").split()[0].replace(",", ""))

    def get_current_id(self):
        return int(self.get_text("#sample-title").split()[1])

    def get_tile_ids(self):
        return list(map(int, self.page.locator("#grid small").all_text_contents()))

    def click_tile(self, index, *modifiers):
        self.page.locator("#grid button").nth(index).click(modifiers=modifiers)

    def wait_for_frame(self):
        self.page.evaluate(_NEXT_FRAME)

    def resize_window(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})
        self.wait_for_frame()

    def accept_page(self):
        self.page.wait_for_selector("#accept-page[aria-disabled=false]")
        self.press_keys("a")

    def download_file(self, button="#save"):
        with self.page.expect_download() as download:
            self.page.click(button)
        path = self.path.with_name(download.value.suggested_filename)
        download.value.save_as(path)
        return path

    def download_decisions(self, button="#save"):
        """Return the label or keyword in the downloaded file, by id."""
        table = Corrections.load(self.download_file(button)).table
        return dict(zip(table["id"].astype(int), table["label"], strict=True))
