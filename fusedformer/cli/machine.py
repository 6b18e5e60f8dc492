"""The hardware and versions that a result was obtained on."""

import importlib.util
import platform
import re
from pathlib import Path

import torch

import fusedformer


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_machine() -> dict[str, str]:
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "fusedformer": fusedformer.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "Triton": importlib.import_module("triton").__version__ if has_triton else "not installed",
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "CPU": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)",
    }


def _processor() -> str:
    """Returns its name with its family and model, since a virtual machine may give only the brand."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", path.read_text(), re.MULTILINE)) if path.exists() else {}
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return platform.machine()
    return f"{fields['model name']}, family {fields['cpu family']} model {fields['model']}"
