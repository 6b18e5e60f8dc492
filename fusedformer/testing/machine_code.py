"""What a compiled kernel's machine code says about it."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)


@dataclasses.dataclass
class CompiledLaunch:
    """One launch under `compile_for`. All but `shared_memory` read NVIDIA machine code."""

    name: str
    programs: int
    kernel: Any  # Triton's CompiledKernel

    @property
    def shared_memory(self) -> int:
        return self.kernel.metadata.shared

    @property
    def registers(self) -> int:
        return self._resource("REG")

    @property
    def spilled_bytes(self) -> int:
        return self._resource("STACK")

    def count(self, pattern: str) -> int:
        """How many instructions have a name that starts with this regular expression, such as "HGMMA"."""
        return sum(re.match(pattern, name) is not None for _, name, _ in self._instructions)

    @property
    def inner_loops(self) -> list[list[str]]:
        """The instruction names of each loop that holds no other, in program order."""
        loops = [
            (target, address)
            for address, name, operands in self._instructions
            if name.startswith("BRA") and (target := int(operands.split()[-1], 16)) < address
        ]
        return [
            [name for address, name, _ in self._instructions if start <= address <= end]
            for start, end in loops
            if not any(start <= first and last < end for first, last in loops)
        ]

    @property
    def serialised(self) -> bool:
        """Whether ptxas gave up overlapping the sm_90 matrix instructions, which it says only in its log."""
        return "are serialized" in self._run_tool("ptxas", "ptx", "-v", "--gpu-name=sm_90a", "-o", "kernel.o")

    @functools.cached_property
    def _instructions(self) -> list[tuple[int, str, str]]:
        listing = self._run_tool("cuobjdump", "cubin", "-sass")
        return [(int(address, 16), name, operands) for address, name, operands in _INSTRUCTION.findall(listing)]

    def _resource(self, name: str) -> int:
        return int(re.findall(rf"{name}:(\d+)", self._run_tool("cuobjdump", "cubin", "-res-usage"))[0])

    def _run_tool(self, tool: str, stage: str, *flags: str) -> str:
        """Run one of the NVIDIA tools that Triton ships on one stage of the compilation."""
        from triton import knobs

        code = self.kernel.asm[stage]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"kernel.{stage}").write_bytes(code.encode() if isinstance(code, str) else code)
            command = [getattr(knobs.nvidia, tool).path, *flags, f"kernel.{stage}"]
            return subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
