"""Counts the kernels of a compiled GPU program, from the text of its optimised HLO."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from arobust.attacks.base import ITERATION_SCOPE

# These only name or regroup buffers.
_WITHOUT_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "after-all")
_CONTROL_FLOW = ("while", "call", "conditional")
_EXCHANGES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-", "async-start")

_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{\n(?P<body>(?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


@dataclasses.dataclass
class Work:
    """Counts kernel launches, the bytes of their operands and results, and the exchanges between cards among them."""

    kernels: int = 0
    bytes: int = 0
    exchanges: int = 0


class Counts(NamedTuple):
    """Holds the work of one iteration of each attack in a program, and all of its other work."""

    iterations: list[Work]
    rest: Work


class _Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: str
    attributes: str


def count(text: str) -> Counts:
    """Counts a program's work on one card.

    A loop that is not an attack's counts as often as it turns, or once if that is unknown. Every branch counts.
    """
    computations = {found["entry"] or found["name"]: found["body"] for found in _COMPUTATION.finditer(text)}
    counts = Counts([], Work())

    def add(computation: str, work: Work, times: int) -> None:
        instructions = [_Instruction(*fields) for fields in _INSTRUCTION.findall(computations[computation])]
        sizes = {each.name: _result_bytes(each) for each in instructions}
        for each in instructions:
            if each.operation == "while" and f'/{ITERATION_SCOPE}/while"' in each.attributes:
                counts.iterations.append(Work())
                add(next(_callees(each)), counts.iterations[-1], 1)
            elif each.operation in _CONTROL_FLOW:
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                for callee in _callees(each):
                    add(callee, work, times * int(turns[1]) if turns else times)
            elif each.operation not in _WITHOUT_KERNEL and not each.operation.endswith("-done"):
                work.kernels += times
                work.bytes += times * sum(
                    sizes[name] for name in (each.name, *re.findall(r"%([^\s,]+)", each.operands))
                )
                work.exchanges += times * each.operation.startswith(_EXCHANGES)

    add("ENTRY ", counts.rest, 1)
    return counts


def _callees(instruction: _Instruction) -> Iterator[str]:
    for names in re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|\S+)", instruction.attributes):
        yield from re.findall(r"%([\w.-]+)", names)


def _result_bytes(instruction: _Instruction) -> int:
    arrays = _ARRAY.findall(instruction.shape)
    if instruction.operation == "custom-call" and len(arrays) > 1 and arrays[-1][0] in ("u8", "s8"):
        arrays.pop()  # a library's workspace
    bits = (
        int(re.sub(r"\D", "", kind) or 8) * math.prod(map(int, re.findall(r"\d+", sides))) for kind, sides in arrays
    )
    return sum(bits) // 8
