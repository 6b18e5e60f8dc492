"""Python runs this as it starts, in every process under `tests.mock_gpu.environment()`."""

import atexit
import contextlib
import os

from tests.mock_gpu import arithmetic, driver

driver.install()
whole_process = contextlib.ExitStack()
atexit.register(whole_process.close)
if os.environ["MOCK_GPU"] == "arithmetic":
    whole_process.enter_context(arithmetic.computing())
