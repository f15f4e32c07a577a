import pytest

from tests.review.browser.driver import ReviewPage


@pytest.fixture(scope="package")
def shared_page(browser):
    """A new tab costs more than most tests. Storage is keyed by path, so tests with their own files are isolated."""
    page, violations = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.accept()))
    page.on("request", lambda request: request.url.startswith("http") and violations.append(request.url))
    return page, violations


@pytest.fixture
def review(shared_page, tmp_path):
    """A 1280×720 page that fails the test on a script error, a dialog or a network request."""
    page, violations = shared_page
    violations.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    yield ReviewPage(page, tmp_path / "review.html")
    assert violations == []
