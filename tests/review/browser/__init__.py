"""The review page in headless Chromium."""
