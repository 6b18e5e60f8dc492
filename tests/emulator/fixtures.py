import pytest

from tests.emulator import extension_running, torch_path_running


@pytest.fixture
def extension_calls():
    """Forces the extension, and fails the test unless it was called."""
    with extension_running() as calls:
        yield calls
    assert calls, "the extension was not called"


@pytest.fixture(params=["extension", "torch"])
def either_backend(request):
    """Runs the test once on the extension and once on the torch path."""
    if request.param == "extension":
        request.getfixturevalue("extension_calls")
        yield
    else:
        with torch_path_running():
            yield
