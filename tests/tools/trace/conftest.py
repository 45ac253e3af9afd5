import pytest
from chromium_page import chromium_page


@pytest.fixture(scope="session")
def page():
    with chromium_page() as opened:
        yield opened
