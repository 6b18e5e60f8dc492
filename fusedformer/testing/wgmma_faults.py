"""Finds, in sm_90 machine code, the known ways in which ptxas miscompiles wgmma, Hopper's asynchronous matmul.

In SASS that is HGMMA. Its operands in shared memory are given by 64-bit descriptors, which lie in uniform registers.

- The ptxas of Triton 3.6 and 3.7 may work a descriptor out from a register that holds something else, or nothing
  (https://github.com/triton-lang/triton/issues/11366).
- That of Triton 3.8 may reuse a register that a running HGMMA has yet to read
  (https://github.com/triton-lang/triton/pull/11781).
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fusedformer.testing.sass import INSTRUCTION_BYTES, Instruction, registers_from, registers_in, successors

Code = Sequence[Instruction]
_MOST_OPEN_GROUPS = 6
_WORD = 2**32


def find_faults(code: Code) -> list[str]:
    if not any(map(_is_matmul, code)):
        return []
    return sorted({*_races(code), *_unwritten_reads(code), *_bad_descriptors(code)})


def _is_matmul(instruction: Instruction) -> bool:
    """Whether it multiplies: an HGMMA with no accumulator only commits the group."""
    return instruction.name.startswith("HGMMA") and instruction.operands[0] != "RZ"


def _commits_a_group(instruction: Instruction) -> bool:
    return instruction.name.startswith("HGMMA") and instruction.operands[-1] == "gsb0"


def _descriptors(matmul: Instruction) -> dict[str, list[str]]:
    """Returns the low and high register of each descriptor. Operand A has none if it lies in ordinary registers."""
    registers = registers_from(" ".join(matmul.operands).partition("gdesc[")[2], 4)
    return {"B": registers[2:]} | ({"A": registers[:2]} if matmul.operands[1].startswith("gdesc") else {})


def _races(code: Code) -> Iterator[str]:
    """Follows every path, with the groups of HGMMAs that may still be running there. The last is yet uncommitted."""
    State = tuple[int, tuple[frozenset[int], ...]]
    waiting: list[State] = [(0, (frozenset(),))]
    seen: set[State] = set()
    while waiting:
        state = waiting.pop()
        index, groups = state
        if state in seen:
            continue
        seen.add(state)
        instruction = code[index]
        if instruction.name.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | {index} if _is_matmul(instruction) else groups[-1])
            if _commits_a_group(instruction):
                groups += (frozenset(),)
            if len(groups) > _MOST_OPEN_GROUPS:  # or a loop that never waits would have endless states
                groups = (groups[0] | groups[1], *groups[2:])
        elif instruction.name.startswith("WARPGROUP.DEPBAR"):  # waits for all but the latest few groups
            groups = groups[-1 - int(instruction.operands[1], 16) :]
        elif running := frozenset().union(*groups):
            yield from _conflicts(instruction, [code[matmul] for matmul in running])
        waiting += [(following, groups) for following in successors(code, index)]


def _conflicts(instruction: Instruction, running: Code) -> Iterator[str]:
    written = set(instruction.written)
    touched = written | registers_in(instruction.operands)
    for matmul in running:
        accumulator, a = matmul.operands[:2]
        columns = int(matmul.name.split("x")[1])
        if written.intersection(registers_from(a, 4)):
            yield f"{instruction} overwrites operand A of the running {matmul}"
        if touched.intersection(registers_from(accumulator, columns // 2)):
            yield f"{instruction} touches the accumulator of the running {matmul}"


def _unwritten_reads(code: Code) -> Iterator[str]:
    """Returns reads of a uniform register that no path to there has written."""
    written_before: dict[int, frozenset[str]] = {0: frozenset()}
    waiting = [0]
    while waiting:
        index = waiting.pop()
        written = written_before[index].union(name for name in code[index].written if name.startswith("U"))
        for following in successors(code, index):
            if following not in written_before or not written <= written_before[following]:
                written_before[following] = written.union(written_before.get(following, ()))
                waiting.append(following)
    for index, written in written_before.items():
        instruction = code[index]
        if instruction.name.startswith("HGMMA"):
            read = set().union(*_descriptors(instruction).values()) if _is_matmul(instruction) else set()
        else:
            read = registers_in(instruction.sources)
        yield from (f"{instruction} reads {x}, which nothing has written" for x in read - written if x.startswith("U"))


class _Value(NamedTuple):
    """A 32-bit word, as something unknown plus a constant."""

    unknown: Hashable = None
    constant: int = 0


class _Registers:
    """Follows values through copies, spills and additions. Any other result is a new unknown."""

    def __init__(self) -> None:
        self._values: dict[str, _Value] = {}

    def read(self, operand: str, word: int = 0) -> _Value:
        if operand in ("RZ", "URZ", "SRZ"):
            return _Value()
        if re.fullmatch(r"-?0x\w+", operand):
            return _Value(None, (int(operand, 16) >> 32 * word) % _WORD)
        if re.fullmatch(r"U?R\d+", operand):
            return self._at(registers_from(operand, word + 1)[word])
        return _Value(object())

    def execute(self, instruction: Instruction) -> None:
        if instruction.name.startswith("STL"):
            bits = re.search(r"\.(64|128)", instruction.name)
            words = int(bits[1]) // 32 if bits else 1
            for word, slot in enumerate(_stack_slots(instruction.operands[0])[:words]):
                self._values[slot] = self.read(instruction.operands[1], word)
        elif written := instruction.written:
            results = [*self._results(instruction.name, instruction.sources), *(_Value(object()) for _ in written)]
            self._values.update(zip(written, results, strict=False))

    def _at(self, place: str) -> _Value:
        return self._values.get(place) or _Value(object())

    def _results(self, name: str, sources: list[str]) -> list[_Value]:
        multiplies_by_zero = name in ("IMAD.U32", "IMAD.X") and sources[0] == "RZ"
        if multiplies_by_zero or re.fullmatch(r"U?MOV(\.SPILL)?|R2UR(\.FILL)?|IMAD\.MOV(\.U32)?", name):
            return [self.read(sources[-1])]
        if name == "CS2R":
            return [self.read(sources[0])] * 2
        if name.startswith("LDL"):
            return [self._at(slot) for slot in _stack_slots(sources[0])]
        if re.fullmatch(r"U?IADD3(\.X)?|VIADD", name):
            return [_sum([self.read(source) for source in sources])]
        if name == "IMAD.X" and sources[1] == "0x1":
            return [_sum([self.read(sources[0]), self.read(sources[2])])]
        if name == "UIADD3.64":
            return [_sum(words) for words in zip(*map(self._read_wide, sources), strict=True)]
        if name.endswith("LOP3.LUT") and sources[-1] == "0x3c":  # three of these swap two registers
            return [_exclusive_or(self.read(sources[0]), self.read(sources[1]))]
        return []

    def _read_wide(self, operand: str) -> list[_Value]:
        low, high = (self.read(operand[1:], word) for word in (0, 1))
        if operand.startswith("-U") and low.unknown is high.unknown is None:
            operand = hex(-(high.constant * _WORD + low.constant))
        return [self.read(operand, word) for word in (0, 1)]


def _stack_slots(address: str) -> list[str]:
    found = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", address)
    return [f"stack {int(found[1] or '0', 16) + 4 * word}" for word in range(4)] if found else []


def _sum(terms: Sequence[_Value]) -> _Value:
    unknowns = sorted((term.unknown for term in terms if term.unknown is not None), key=hash)
    unknown = unknowns[0] if len(unknowns) == 1 else tuple(unknowns) or None
    return _Value(unknown, sum(term.constant for term in terms) % _WORD)


def _exclusive_or(left: _Value, right: _Value) -> _Value:
    """Its unknown is the set of the values that have not cancelled."""
    first, second = (x.unknown if isinstance(x.unknown, frozenset) else frozenset([x]) for x in (left, right))
    return next(iter(first ^ second)) if len(first ^ second) == 1 else _Value(first ^ second)


def _bad_descriptors(code: Code) -> Iterator[str]:
    """One matmul is a chain of HGMMAs that step through a tile. Its descriptors must differ in the low word, which is
    the address, and share a constant high word, which names the swizzle in its top two bits."""
    registers = _Registers()
    chains: dict[tuple[str, str], list[list[_Value]]] = {}
    for instruction in _twice_round_each_loop(code):
        if not _is_matmul(instruction):
            registers.execute(instruction)
            continue
        for operand, words in _descriptors(instruction).items():
            chains.setdefault((instruction.operands[0], operand), []).append([*map(registers.read, words)])
        if _commits_a_group(instruction):
            for (_, operand), chain in chains.items():
                lows, (high, *others) = zip(*chain, strict=True)
                if high.unknown is not None or not high.constant >> 30 or set(others) - {high}:
                    yield f"the chain that ends with {instruction} has a wrong high word in {operand}'s descriptor"
                elif len(set(lows)) < len(lows):
                    yield f"the chain that ends with {instruction} repeats a descriptor of {operand}"
            chains.clear()


def _twice_round_each_loop(code: Code) -> Iterator[Instruction]:
    index = 0
    repeated = set()
    while index < len(code):
        instruction = code[index]
        yield instruction
        target = instruction.branch_target
        if target is not None and target < instruction.address and instruction.predicated and index not in repeated:
            repeated.add(index)
            index = target // INSTRUCTION_BYTES
        else:
            index += 1
