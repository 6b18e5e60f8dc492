"""Python runs this as it starts, in every process under `tests.mock_gpu.environment()`."""

import atexit
import contextlib
import os
import time

from tests.mock_gpu import arithmetic, driver

driver.install()
whole_process = contextlib.ExitStack()
atexit.register(whole_process.close)
# After a backward pass, autograd's thread needs the GIL once more, and aborts the process if Python has begun to end.
atexit.register(time.sleep, 0.1)
if os.environ["MOCK_GPU"] == "arithmetic":
    whole_process.enter_context(arithmetic.computing())
