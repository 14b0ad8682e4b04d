"""Runs a launch.

Each step takes the earliest block at which any lane waits, for all the waves that are there. Blocks are
ordered so that this brings diverged lanes together again where the hardware does.
"""

import math
from dataclasses import dataclass

import networkx
import numpy as np

from . import amdgcn
from .formats import CONSTANT, LANES, LDS, Fault, per_lane, to_bytes
from .instructions import model_of
from .memory import HiddenArguments, Lds
from .parser import Instruction, Module

_LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
_WAVES_AT_ONCE = 256
_MOST_STEPS = 200_000


@dataclass
class Block:
    steps: list
    """Each instruction between the phis and the branch, with its model."""
    branch: Instruction
    edges: list
    """For each label of the branch: where its lanes wait, and the pairs of phi and operand to assign."""
    inputs: set
    outputs: set


class Kernel:
    def __init__(self, ir, arch):
        self.arch, self.module = arch, Module(ir)
        self.blocks = _link(self.module)

    def launch(self, grid, threads, arguments, memory, dynamic_lds=0):
        """`arguments` holds the bytes of each parameter."""
        lds, parameters = self.module.static_lds + dynamic_lds, self.module.parameters
        if lds > _LDS_BYTES[self.arch]:
            raise Fault(f"{lds} bytes of LDS are more than {self.arch} has")
        fixed = dict(self.module.constants)
        for name, kind, data in zip(parameters.operands, parameters.kinds, arguments, strict=True):
            fixed[name] = kind.from_bytes(np.frombuffer(data, np.uint8).reshape(1, 1, -1))
        groups, step = np.arange(math.prod(grid)), _WAVES_AT_ONCE * LANES // threads
        with np.errstate(all="ignore"):
            for first in range(0, len(groups), step):
                Waves(self, grid, groups[first : first + step], threads, fixed, memory, lds).run()


class Waves:
    """Some whole workgroups. Models see the running waves: `active` is their mask of lanes."""

    def __init__(self, kernel, grid, groups, threads, fixed, memory, lds):
        self.arch, self.grid, self.memory = kernel.arch, grid, memory
        self._blocks, self._fixed, self._groups, self._waves_each = (
            kernel.blocks,
            fixed,
            groups,
            threads // LANES,
        )
        self._lds, self._registers = Lds(len(groups), lds), {}
        self._waiting_at = np.zeros((len(groups) * self._waves_each, LANES), np.int32)
        self._hidden_arguments = HiddenArguments(grid)
        self._running = self.active = None

    def run(self):
        for _ in range(_MOST_STEPS):
            if (place := self._waiting_at.min()) == len(self._blocks):
                return
            here, block = self._waiting_at == place, self._blocks[place]
            if isinstance(block, int):
                self._waiting_at[here] = block
            else:
                self._running = np.flatnonzero(here.any(1))
                self.active = here[self._running]
                self._run_block(block)
        raise Fault("the kernel does not end")

    def workgroup_id(self, axis):
        return np.unravel_index(self._groups[self._running // self._waves_each], self.grid, "F")[axis][
            :, None
        ]

    def thread_id(self):
        return (self._running % self._waves_each * LANES)[:, None] + np.arange(LANES)

    def spread(self, value):
        """With a cell of its own for each lane of each running wave."""
        return np.broadcast_to(value, (*self.active.shape, *value.shape[2:]))

    def load(self, space, addresses, kind, where=True):
        lanes, data = self.active & where, np.zeros((*self.active.shape, kind.size), np.uint8)
        source, whose = self._memory_of(space, lanes)
        data[lanes] = source.read(*whose, self.spread(addresses)[lanes], kind.size)
        return kind.from_bytes(data)

    def store(self, space, addresses, value, where=True):
        lanes = self.active & where
        target, whose = self._memory_of(space, lanes)
        target.write(*whose, self.spread(addresses)[lanes], self.spread(to_bytes(value))[lanes])

    def add_in_lds(self, addresses, value):
        lanes, before = self.active, np.zeros(self.active.shape, value.dtype)
        lds, whose = self._memory_of(LDS, lanes)
        before[lanes] = lds.add(*whose, self.spread(addresses)[lanes], self.spread(value)[lanes])
        return before

    def barrier(self):
        groups = np.unique(self._running // self._waves_each)
        elsewhere = (self._waiting_at < len(self._blocks)).any(1)
        elsewhere[self._running] = False
        if elsewhere.reshape(-1, self._waves_each)[groups].any():
            raise Fault("only some waves of a workgroup reach this barrier")
        self._lds.barrier(groups)

    def _memory_of(self, space, lanes):
        if space != LDS:
            return self._hidden_arguments if space == CONSTANT else self.memory, ()
        return self._lds, np.divmod(self._running[lanes.nonzero()[0]], self._waves_each)

    def _run_block(self, block):
        values = {name: self._fetch(name) for name in block.inputs}
        for instruction, model in block.steps:
            try:
                values[instruction.result] = model(self, instruction, *map(values.get, instruction.operands))
            except Fault as fault:
                raise Fault(f"{fault}: {instruction.text}") from None
        for name in block.outputs:
            self._keep(name, values[name], self.active)
        taken = self.spread(_edge_taken(block.branch, *map(values.get, block.branch.operands)))
        places = np.array([place for place, _ in block.edges], np.int32)
        self._waiting_at[self._running] = np.where(
            self.active, places[taken], self._waiting_at[self._running]
        )
        for edge, (_, phis) in enumerate(block.edges):
            if (lanes := self.active & (taken == edge)).any():
                for phi, operand in phis:
                    self._keep(phi, values[operand], lanes)

    def _fetch(self, name):
        return self._fixed[name] if name in self._fixed else self._registers[name][self._running]

    def _keep(self, name, value, lanes):
        if name not in self._registers:
            self._registers[name] = np.zeros((*self._waiting_at.shape, *value.shape[2:]), value.dtype)
        register = self._registers[name]
        if not lanes.all():
            value = np.where(per_lane(lanes, value), value, register[self._running])
        register[self._running] = value


def _edge_taken(branch, selector=None, *cases):
    if branch.operation == "unreachable":
        raise Fault("an unreachable block was reached")
    if selector is None:
        return np.zeros((1, 1), int)
    if branch.operation == "switch":
        return sum((selector == case) * edge for edge, case in enumerate(cases, 1))
    return (~selector).astype(int)


def _link(module):
    """The blocks in running order. An integer stands for the end of a loop, and is the place of its head."""
    graph = networkx.DiGraph({label: body[-1].labels for label, body in module.blocks.items()})
    order = _order(graph, next(iter(module.blocks)))
    place = {entry: index for index, entry in enumerate(order)}
    blocks = []
    for entry in order:
        if entry not in module.blocks:
            blocks.append(place[entry[0]])
            continue
        *body, branch = (each for each in module.blocks[entry] if each.operation != "phi")
        edges = [
            (
                place[label] if place[label] > place[entry] else place[label, "end"],
                _phis(module, entry, label),
            )
            for label in branch.labels
        ]
        results = {each.result for each in body}
        used = {name for each in (*body, branch) for name in each.operands}
        used |= {operand for _, phis in edges for _, operand in phis}
        steps = [(each, amdgcn.model_of(each) or model_of(each)) for each in body]
        blocks.append(Block(steps, branch, edges or [(len(order), [])], used - results, results))
    shared = {name for block in blocks if isinstance(block, Block) for name in block.inputs}
    for block in blocks:
        if isinstance(block, Block):
            block.outputs &= shared
    return blocks


def _phis(module, source, target):
    phis = [each for each in module.blocks[target] if each.operation == "phi"]
    return [(phi.result, phi.operands[phi.labels.index(source)]) for phi in phis]


def _order(graph, head):
    """Topological, with the blocks of each loop together: its head first, and `(head, "end")` last."""
    graph = graph.copy()
    graph.remove_edges_from(list(graph.in_edges(head)))
    parts, order = networkx.condensation(graph), []
    for part in networkx.topological_sort(parts):
        members = parts.nodes[part]["members"]
        first = next(label for label in members if label == head or set(graph.pred[label]) - members)
        loop = graph.subgraph(members)
        order += [*_order(loop, first), (first, "end")] if loop.number_of_edges() else [first]
    return order
