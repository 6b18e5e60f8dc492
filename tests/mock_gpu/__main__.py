"""`python -m tests.mock_gpu [--no-arithmetic] COMMAND...` runs any command on the mock."""

import argparse
import os
import sys

from tests import mock_gpu

parser = argparse.ArgumentParser("python -m tests.mock_gpu", description="Run a command on the mock H100.")
parser.add_argument("--no-arithmetic", action="store_true", help="compile and launch kernels, but compute nothing")
parser.add_argument("command")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
if reason := mock_gpu.why_unavailable():
    sys.exit(reason)
os.execvpe(options.command, [options.command, *options.arguments], mock_gpu.environment(not options.no_arithmetic))
