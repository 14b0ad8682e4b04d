"""Reads an AMD assembly listing."""

import re

import networkx


class Listing:
    def __init__(self, text):
        self.text = text
        self.instructions = re.findall(
            r"^\s+((?:[sv]|ds|buffer|global|flat|scratch)_.*?)\s*$", text, re.MULTILINE
        )

    def __str__(self):
        registers = f"{self.field('vgpr_count')} VGPRs, {self.field('sgpr_count')} SGPRs"
        return f"{registers}, {self.field('group_segment_fixed_size')} bytes of LDS"

    @property
    def spills(self):
        return sum(map(self.field, ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")))

    def field(self, name):
        return int(re.search(rf"\.{name}:\s+(\d+)", self.text)[1])

    def count(self, pattern):
        return sum(bool(re.match(pattern, instruction)) for instruction in self.instructions)

    def summary(self):
        kinds = {
            "vector": "v_(?!mfma)",
            "matrix": "v_mfma",
            "LDS": "ds_",
            "memory": "buffer|global",
            "scalar": "s_",
        }
        return ", ".join(f"{self.count(pattern)} {kind}" for kind, pattern in kinds.items()) + " instructions"

    def loop_holding(self, instruction):
        """The innermost loop that has this instruction, with any loops inside it."""
        blocks = re.split(r"(?m)^(?=\.LBB\w+:|\ts_c?branch)", self.text[: self.text.rindex("s_endpgm")])
        labels = {block.partition(":")[0]: place for place, block in enumerate(blocks)}
        flow = networkx.DiGraph()
        for place, block in enumerate(blocks):
            if branch := re.match(r"\ts_c?branch\w* (\S+)", block):
                flow.add_edge(place, labels[branch[1]])
            if not block.startswith("\ts_branch"):
                flow.add_edge(place, place + 1)
        loop = None
        while inner := [
            part
            for part in networkx.strongly_connected_components(flow)
            if len(part) > 1 and any(instruction in blocks[place] for place in part)
        ]:
            (loop,) = inner
            entries = {place for place in loop if set(flow.pred[place]) - loop}
            flow.remove_edges_from([(source, entry) for entry in entries for source in loop])
        return Listing("".join(blocks[place] for place in sorted(loop)))
