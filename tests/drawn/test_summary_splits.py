"""However sequences are cut into chunks, decode steps and rejected drafts, they leave the same summaries."""

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import dispatch
from dispatch.testing import Draw
from dispatch.testing.cases._shared import starts_of
from dispatch.testing.cases.norm_rope import norm_rope
from tests.drawn.strategies import EXAMPLES

REQUESTS, LENGTH, DRAFTS = 2, 24, 4
SMALLEST_RING = 7 + DRAFTS
DECODE = "decode"

CHUNK = st.tuples(st.integers(0, 18), st.just(0))
SPECULATION = st.tuples(st.integers(1, 3), st.integers(0, DRAFTS))
STEP = st.just(DECODE) | st.tuples(*[CHUNK | SPECULATION] * REQUESTS)
"""A fused step for all, or for each request the tokens that it keeps and the drafts that it then rejects."""


class Engine:
    """Serves fixed sequences. Each position has a true token and a wrong draft."""

    def __init__(self, device, capacity):
        self.device, self.capacity, self.lengths = device, capacity, [0] * REQUESTS
        draw, rows = Draw(0), 2 * REQUESTS * LENGTH
        call = norm_rope(draw, positions=range(rows)) | {"z": draw.normal(rows, 256, dtype=torch.bfloat16)}
        self.model = {
            name: value.to(device) if torch.is_tensor(value) else value for name, value in call.items()
        }
        self.z = self.model.pop("z")
        self.mean = torch.full((REQUESTS, LENGTH // 8, 256), 0xFF, dtype=torch.uint8, device=device)
        self.ring = torch.full((REQUESTS * capacity, 512), torch.nan, dtype=torch.bfloat16, device=device)

    def step(self, step):
        tokens, counts, ends = [], [], []
        for request, (kept, rejected) in enumerate([(1, 0)] * REQUESTS if step == DECODE else step):
            first, accepted = self.lengths[request], min(self.lengths[request] + kept, LENGTH)
            end = min(accepted + rejected, LENGTH)
            tokens += [(request, position, position >= accepted) for position in range(first, end)]
            self.lengths[request] = accepted
            counts.append(end - first)
            ends.append(end)
        request, position, wrong = torch.tensor(tokens, dtype=torch.int64, device=self.device).view(-1, 3).T
        slots, bases = request * LENGTH + position, request * self.capacity
        rows = 2 * slots + wrong
        call = self.model | {name: self.model[name][rows] for name in ("query", "key", "weights")}
        call["positions"] = position
        if step == DECODE:
            call |= {"decode_cache": self.mean, "decode_ring": self.ring, "decode_z": self.z[rows]}
            call |= {"decode_slots": slots, "decode_ring_base": bases}
            dispatch.op("indexer_norm_rope", **call, decode_ring_capacity=self.capacity)
        else:
            _, key, _ = dispatch.op("indexer_norm_rope", **call)
            batch = starts_of(counts).to(self.device), torch.tensor(ends, device=self.device)
            state = bases, self.mean, self.ring, self.capacity
            dispatch.op("summary_update", key, self.z[rows, None], slots, *batch, *state)


def summaries_after(steps, device, capacity):
    engine = Engine(device, capacity)
    for step in [*steps, [(LENGTH, 0)] * REQUESTS]:
        engine.step(step)
    return engine.mean


@pytest.mark.parity_ops("summary_update")
def test_every_split_leaves_the_same_summaries(parity_target):
    device = parity_target.device

    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(STEP, min_size=3, max_size=8), st.integers(SMALLEST_RING, 17))
    @example([((5, 0), (6, 0)), *[DECODE] * 4], SMALLEST_RING)
    @example([((6, 0), (13, 0)), ((1, DRAFTS), (1, DRAFTS)), DECODE, ((1, 1), (1, 3))], SMALLEST_RING)
    def agrees(steps, capacity):
        assert torch.equal(summaries_after(steps, device, capacity), in_one_chunk)

    with dispatch.use(parity_target.backend):
        in_one_chunk = summaries_after([], device, SMALLEST_RING)
        assert not in_one_chunk.view(torch.float8_e4m3fn).float().isnan().any()
        agrees()
