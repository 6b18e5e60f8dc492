"""NVIDIA's machine code, SASS, as `cuobjdump -sass` lists it: instructions, their registers, and control flow."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)
_PREDICATE = re.compile(r"!?U?P(\d|T)")
_WRITES_NO_REGISTER = re.compile(
    r"ST|RED(?!UX)|BAR|BRA|EXIT|LDGSTS|LDGDEPBAR|DEPBAR|WARPGROUP|WARPSYNC|BSSY|BSYNC|NOP|FENCE|MEMBAR|CALL|RET|R2P"
    r"|U?[IFHD]SETP|U?PLOP"
)
_WRITES_FOUR = re.compile(r"\.128|^HMMA|^LDSM.*\.4$")
_WRITES_TWO = re.compile(r"\.64|WIDE|^CS2R$|^[FI]2[FI]\.[SUF]64|^LEPC|^LDSM.*\.2$")
INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    address: int
    name: str
    operands: list[str]
    predicated: bool

    def __str__(self) -> str:
        return f"{self.name} at {self.address:#x}"

    @property
    def written(self) -> list[str]:
        """Ordinary (R) and uniform (UR) registers."""
        if _WRITES_NO_REGISTER.match(self.name):
            return []
        writes_a_predicate_too = _PREDICATE.match(self.operands[0]) and re.match("SHFL|U?LOP3|R2UR", self.name)
        count = 1
        if _WRITES_FOUR.search(self.name):
            count = 4
        elif _WRITES_TWO.search(self.name):
            count = 2
        return registers_from(self.operands[1 if writes_a_predicate_too else 0], count)

    @property
    def sources(self) -> list[str]:
        """The operands that are read, but for predicates."""
        values = [operand for operand in self.operands if not _PREDICATE.fullmatch(operand)]
        return values[1:] if self.written else values

    @property
    def branch_target(self) -> int | None:
        return int(self.operands[-1].split()[-1], 16) if self.name.startswith("BRA") else None


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), name, [x.strip() for x in operands.replace(".reuse", "").split(",")], bool(guard))
        for address, guard, name, operands in _LINE.findall(listing)
    ]


def inner_loops(code: Sequence[Instruction]) -> list[list[str]]:
    """Returns the instruction names of each loop that holds no other, in program order."""
    loops = [
        (target, branch.address)
        for branch in code
        if (target := branch.branch_target) is not None and target < branch.address
    ]
    return [
        [instruction.name for instruction in code if start <= instruction.address <= end]
        for start, end in loops
        if not any(start <= first and last < end for first, last in loops)
    ]


def registers_from(operand: str, count: int) -> list[str]:
    """Returns a wide operand's registers, of which it names only the first; none for a constant."""
    found = re.match(r"[-~|!]*(U?R)(\d+)", operand)
    return [f"{found[1]}{int(found[2]) + word}" for word in range(count)] if found else []


def registers_in(operands: Sequence[str]) -> set[str]:
    return set(re.findall(r"\bU?R\d+", " ".join(operands)))


def successors(code: Sequence[Instruction], index: int) -> list[int]:
    """Returns the indices of the instructions that may run next."""
    instruction = code[index]
    following = [index + 1] if index + 1 < len(code) else []
    if (target := instruction.branch_target) is not None:
        is_conditional = instruction.predicated or len(instruction.operands) > 1 or "DIV" in instruction.name
        return [target // INSTRUCTION_BYTES, *(following if is_conditional else [])]
    return [] if re.match("EXIT|RET", instruction.name) and not instruction.predicated else following
