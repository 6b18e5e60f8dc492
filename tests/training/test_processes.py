"""The command in processes of its own, with the real tiny preset: signals from outside, and torchrun."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.training import toy

pytestmark = pytest.mark.slow

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK


@contextlib.contextmanager
def started(*arguments):
    options = {"env": ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(*arguments):
    with started(*arguments) as process:
        said = process.communicate()[0]
    assert process.returncode == 0, said
    return said


def training(files, out, *flags, **options):
    options = {"batch_tokens": 100, "warmup_steps": 50, "device": "cpu"} | options
    return "-m", "fusedformer", *toy.train_arguments(files, out, *flags, **options)


def signal_later(arguments, out, number):
    """Sends the signal once the run has made three more steps. Returns its exit status and output."""
    steps = len(toy.history(out)) + 3
    with started(*arguments) as process:
        while len(toy.history(out)) < steps:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        process.send_signal(number)
        said = process.communicate()[0]
    return process.returncode, said


def test_a_run_survives_ctrl_c_sigterm_and_kill_9(files, out, tmp_path):
    for number in (signal.SIGINT, signal.SIGTERM):
        status, said = signal_later(training(files, out, "--resume"), out, number)
        assert status == 128 + number
        assert f"Stopped and saved at step {len(toy.history(out))};" in said
    assert signal_later(training(files, out, "--resume", save_every=1), out, signal.SIGKILL)[0] == -signal.SIGKILL
    steps = len(toy.history(out)) + 2
    assert "Resuming from step" in finish(*training(files, out, "--resume", max_steps=steps))
    finish(*training(files, tmp_path / "unbroken", max_steps=steps))
    toy.assert_same_run(out, tmp_path / "unbroken")


def test_two_ranks_make_the_update_of_one_process(files):
    said = finish(*TORCHRUN, Path(__file__).with_name("two_ranks.py"), *files)
    assert said.count("agrees under DistributedDataParallel") == said.count("agrees under sharded") == 4


def test_the_command_under_torchrun_follows_one_process(files, valid, out, tmp_path):
    options = {"max_steps": 6, "save_every": 3, "dropout": 0, "precision": "fp32", "valid": valid}
    said = finish(*TORCHRUN, *training(files, out, **options))
    assert said.count("on 2 cpu ranks") == 1
    toy.command(*training(files, tmp_path / "alone", **options)[2:])
    np.testing.assert_allclose(toy.history(out), toy.history(tmp_path / "alone"), rtol=1e-4)
    assert [step for step, _ in toy.history(out, "bleu")] == [3, 6]


def test_torchrun_stops_on_sigterm_and_resumes(files, out, tmp_path):
    _, said = signal_later([*TORCHRUN, *training(files, out)], out, signal.SIGTERM)
    steps = len(toy.history(out))
    assert f"Stopped and saved at step {steps};" in said
    finish(*TORCHRUN, *training(files, out, "--resume", max_steps=steps + 3))
    finish(*TORCHRUN, *training(files, tmp_path / "unbroken", max_steps=steps + 3))
    toy.assert_same_run(out, tmp_path / "unbroken")


def test_translate_answers_each_line_with_no_plotting_or_scoring_package(trained):
    absent = "dict.fromkeys(['matplotlib', 'sacrebleu', 'transformers', 'ctranslate2'])"
    code = f"import sys; sys.modules |= {absent}; from fusedformer.cli import app; app()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, "translate", trained], bufsize=0, **pipes) as process:
        for line, answer in [(b"red dog\n", b"rot Hund\n"), (b"old\n", b"alt\n")]:
            process.stdin.write(line)
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == answer
        process.stdout.close()
        process.stdin.write(b"red\n")
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE
