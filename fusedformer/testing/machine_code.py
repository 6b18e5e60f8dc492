"""What a compiled kernel's machine code says about it."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from fusedformer.testing import sass, wgmma_faults

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


@dataclasses.dataclass
class CompiledLaunch:
    """One launch under `compile_for`. All but `shared_memory` read NVIDIA machine code."""

    name: str
    programs: int
    kernel: "CompiledKernel"
    stages_dropped: int = 0  # from the tile's pipeline, to fit the shared memory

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
        """Returns how many instructions have a name that starts with this regular expression, such as "HGMMA"."""
        return sum(re.match(pattern, instruction.name) is not None for instruction in self._instructions)

    @property
    def inner_loops(self) -> list[list[str]]:
        """The instruction names of each loop that holds no other, in program order."""
        return sass.inner_loops(self._instructions)

    @property
    def serialised(self) -> bool:
        """Whether ptxas gave up overlapping sm_90's tensor core instructions, which it says only in its log."""
        from triton.backends.nvidia.compiler import get_ptxas  # Triton ships two

        return "are serialized" in self._run_tool(
            get_ptxas(90).path, "ptx", "-v", "--gpu-name=sm_90a", "-o", "kernel.o"
        )

    @property
    def miscompiles(self) -> list[str]:
        """Each place where ptxas has made one of its known mistakes with sm_90's tensor cores."""
        return wgmma_faults.find_faults(self._instructions) if "wgmma" in self.kernel.asm["ptx"] else []

    @functools.cached_property
    def _instructions(self) -> list[sass.Instruction]:
        return sass.parse(self._dump("-sass"))

    def _resource(self, name: str) -> int:
        return int(re.findall(rf"{name}:(\d+)", self._dump("-res-usage"))[0])

    def _dump(self, flag: str) -> str:
        from triton import knobs

        return self._run_tool(knobs.nvidia.cuobjdump.path, "cubin", flag)

    def _run_tool(self, tool: str, stage: str, *flags: str) -> str:
        """Returns what one of the NVIDIA tools that Triton ships prints for one stage of the compilation."""
        code = self.kernel.asm[stage]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"kernel.{stage}").write_bytes(code.encode() if isinstance(code, str) else code)
            command = [tool, *flags, f"kernel.{stage}"]
            return subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
