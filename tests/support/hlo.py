"""Reads a compiled program's optimized HLO: what it launches, copies and waits for."""

import math
import re
from collections import namedtuple

_TYPES = {"bfloat16": "bf16", "float32": "f32", "float16": "f16", "int8": "s8", "int4": "s4"}
_CONTROL = {"while", "conditional", "call"}
_FREE = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier"}
_PRODUCTS = {"dot", "convolution", "reduce", "custom-call"}
_UPDATES = {"dynamic-update-slice", "scatter"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?[\]})]) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")


class Buffer(namedtuple("Buffer", "dtype shape on_chip")):
    @property
    def size(self):
        return math.prod(self.shape)


class Instruction(namedtuple("Instruction", "name results kind operands details")):
    def detail(self, pattern):
        found = re.search(pattern, self.details)
        return found and found[1]

    @property
    def callees(self):
        roles = "calls|to_apply|body|condition|true_computation|false_computation"
        listed = re.findall(rf"(?:{roles})=%[\w.-]+|branch_computations=\{{[^}}]*", self.details)
        return re.findall(r"%([\w.-]+)", " ".join(listed))

    @property
    def is_launched(self):
        """False for bookkeeping, and for the second half of an asynchronous operation."""
        return self.kind not in _FREE | _CONTROL and not self.kind.endswith("-done")

    @property
    def cycles(self):
        """The TPU compiler's own estimate, which ranks alternatives and is no measurement."""
        return int(self.detail(r'"estimated_cycles":"(\d+)"') or 0)

    def __repr__(self):
        return f"{self.name} = {self.kind} -> {[f'{r.dtype}{list(r.shape)}' for r in self.results]}"


class Module:
    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, results, kind, operands, details = found.groups("")
                buffers = [
                    Buffer(dtype, tuple(map(int, re.findall(r"\d+", shape))), "S(1)" in layout)
                    for dtype, shape, layout in re.findall(r"(\w+)\[([\d,]*)\](\S*)", results)
                ]
                operands = re.findall(r"%([\w.-]+)", operands) or [operands]
                current[name] = Instruction(name, buffers, kind, operands, details)

    @property
    def step(self):
        """The body of the outer loop: one step of decoding, or one chunk of prefill."""
        loops = [each for each in self.computations[self.entry].values() if each.kind == "while"]
        bodies = [loop.detail(r"body=%([\w.-]+)") for loop in loops]
        return max(bodies, key=lambda body: len(list(self.walk(body))))

    def walk(self, computation):
        """Each instruction with its computation, through all loops and branches but no fusion."""
        for each in self.computations[computation].values():
            yield each, computation
            for callee in each.callees if each.kind in _CONTROL else ():
                yield from self.walk(callee)

    def kinds_in(self, instruction):
        """The instruction's kind, and those of all that is fused into it."""
        fused = instruction.callees if instruction.kind == "fusion" else ()
        inner = (each for callee in fused for each in self.computations[callee].values())
        return {instruction.kind}.union(*map(self.kinds_in, inner))

    def trip_count(self, loop):
        """None where it depends on data. A TPU program states it only in the loop's condition."""
        if known := loop.detail(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = self.computations[loop.detail(r"condition=%([\w.-]+)")].values()
        kinds = sorted(each.kind for each in condition)
        if kinds == ["compare", "constant", "get-tuple-element", "parameter"]:
            return next(int(each.operands[0]) for each in condition if each.kind == "constant")
        return None

    def open_loops(self):
        """The loops within a step whose trip count depends on data."""
        loops = (each for each, _ in self.walk(self.step) if each.kind == "while")
        return [loop for loop in loops if self.trip_count(loop) is None]

    def total(self, cost, computation=None):
        """The sum of `cost` over one step, through the dearest branches and all trips of loops.

        A loop whose trip count depends on data counts once.
        """
        total = 0
        for each in self.computations[computation or self.step].values():
            callees = each.callees if each.kind in _CONTROL else ()
            inner = [self.total(cost, callee) for callee in callees]
            if each.kind == "while":
                inner = [sum(inner) * (self.trip_count(each) or 1)]
            total += cost(each) + max(inner, default=0)
        return total

    def launches(self):
        """A step's kernels on a GPU, or its operations on a TPU, where scalar ones cost nothing."""
        return self.total(
            lambda each: (
                each.is_launched
                and (each.kind == "fusion" or any(result.shape for result in each.results))
            )
        )

    def results(self, *kinds):
        """What the instructions of these kinds make, outside fusions."""
        found = (each for each, _ in self.walk(self.entry) if each.kind in kinds)
        return [result for each in found for result in each.results]

    def reading(self, stored):
        """Each launched instruction that reads one of the `stored` arrays, with that array."""
        by_size = {(_TYPES[array.dtype.name], array.size): array for array in stored}
        for each, computation in self.walk(self.entry):
            scope = self.computations[computation]
            read = [part for name in each.operands if name in scope for part in scope[name].results]
            for key in {(part.dtype, part.size) for part in read} & by_size.keys():
                if each.is_launched:
                    yield each, by_size[key]

    def copies(self, stored, slots=128):
        """Each second copy of a weight or of a cache's buffer, with the instruction that makes it.

        A copy may be wider, tiled otherwise, or partial: a sixteenth of a weight, or `slots` slots.
        Products, updates in place and a TPU's prefetches into its on-chip memory are no copies.
        """
        found = []
        for each, array in self.reading(stored):
            least = array.size // 16 if array.ndim < 4 else array.size // array.shape[2] * slots
            kinds, is_move = self.kinds_in(each), each.kind.endswith("-start")
            if is_move and any(result.on_chip for result in self.destinations(each)):
                continue
            for result in self.destinations(each) if is_move else each.results:
                is_whole = result.size == array.size
                is_update = (
                    kinds & _UPDATES and is_whole and result.dtype == _TYPES[array.dtype.name]
                )
                is_product = kinds & _PRODUCTS and not is_whole
                if result.size >= least and not is_update and not is_product:
                    found.append((each, result))
        return found

    def is_write_back(self, instruction):
        """Whether it moves an array from a TPU's on-chip memory to its main memory."""
        return instruction.kind == "copy-start" and instruction.results[1].on_chip

    def destinations(self, start):
        """What an asynchronous instruction makes, which its second half states."""
        every = (each for each, _ in self.walk(self.entry))
        return next(each.results for each in every if start.name in each.operands)
