"""A real browser for the tests of pages."""

import os
import shutil

import pytest


def open_browser(*more_flags):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("no chromium and chromedriver (Debian's chromium and chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "mute-audio"]
    flags += ["disable-background-networking", "disable-component-update", "disable-sync"]
    flags += ["autoplay-policy=no-user-gesture-required"] + ["no-sandbox"] * (os.geteuid() == 0)
    for flag in [*flags, *more_flags]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
