"""A second real browser for the tests of pages."""

import shutil

import pytest


def open_firefox(preferences=None):
    webdriver = pytest.importorskip("selenium.webdriver")
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (firefox and (driver := shutil.which("geckodriver"))):
        pytest.skip("no firefox and geckodriver (Debian's firefox-esr, conda-forge's geckodriver)")
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox
    options.add_argument("--headless")
    quiet = {"media.autoplay.default": 0, "media.volume_scale": "0.0", "network.proxy.type": 0}
    # Each further process costs as much as a test.
    lean = {"fission.autostart": False, "dom.ipc.processPrelaunch.enabled": False}
    for name, value in (quiet | lean | (preferences or {})).items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))
