"""As plain loops, the Step5 ops that have a rounding or a tie which no recorded call shows."""

import numpy as np
import torch

from tests.kit.loops import E4M3, Loops, decode, f32, numbers, ragged_rows, rounded, store_fp8


def mean_square(values):
    return f32(np.mean(values.astype(float) ** 2))


def rotate(values, cos_sin, dtype, native):
    half, out = len(cos_sin) // 2, values.copy()
    a, b, cos, sin = values[:half], values[half : 2 * half], cos_sin[:half], cos_sin[half:]
    products = rounded([a * cos, b * sin, b * cos, a * sin], dtype if native else torch.float32)
    out[:half], out[half : 2 * half] = products[0] - products[1], products[2] + products[3]
    return rounded(out, dtype)


class Step5(Loops):
    def indexer_norm_rope(
        self, query, key, weights, q_weight, k_weight, k_bias, table, positions, eps, centred, native, **rest
    ):
        (q, k, w), dtype, heads = rest["out"], query.dtype, weights.shape[1] // rest["num_groups"]
        q.view(torch.uint8).zero_()
        w.zero_()
        for token in range(len(query)):
            cos_sin = numbers(table[positions[token]])
            for head, values in enumerate(numbers(query[token]).reshape(-1, 256)):
                unit = values * (1 / np.sqrt(mean_square(values) + f32(eps)))
                if centred:
                    normed = unit * (numbers(q_weight) + 1)
                else:
                    normed = rounded(unit, q_weight.dtype) * numbers(q_weight)
                place = token, *divmod(head, heads)
                store_fp8(q[place], rotate(rounded(normed, dtype), cos_sin, dtype, native))
                w[place] = float(f32(weights[token, head].item()) * f32(heads**-0.5))
            values = numbers(key[token]) - f32(numbers(key[token]).mean(dtype=float))
            normed = values * (1 / np.sqrt(mean_square(values) + f32(eps))) * numbers(k_weight) + numbers(
                k_bias
            )
            k[token, 0] = torch.from_numpy(rotate(rounded(normed, dtype), cos_sin, dtype, native))
        if rest["decode_cache"] is not None:
            names = "cache", "ring", "z", "slots", "ring_base", "ring_capacity"
            self.fused_update(k, positions, *(rest[f"decode_{name}"] for name in names))

    def fused_update(self, k, positions, mean, ring, z, slots, bases, capacity):
        for token, slot in enumerate(slots.tolist()):
            base, position = int(bases[token]), int(positions[token])
            entry = torch.cat([k[token, 0].float(), z[token].float()])
            if slot >= 0 and base >= 0 and position % 8 == 7:
                earlier = [ring[base + p % capacity] for p in range(position - 7, position)]
                self.pool(mean, slot, [*earlier, entry])
            elif slot >= 0 and base >= 0:
                ring[base + position % capacity] = entry

    def summary_update(self, key, z, slots, starts, seq_lens, bases, mean, ring, capacity):
        old_ring, entries = ring.clone(), {}
        for row, request, position in ragged_rows(starts, seq_lens):
            slot, base = int(slots[row]), int(bases[row])
            if slot < 0 or base < 0:
                continue
            entries[request, position] = torch.cat([key[row, 0], z[row, 0]])
            if position % 8 == 7:
                region = range(position - 7, position + 1)
                self.pool(
                    mean, slot, [entries.get((request, p), old_ring[base + p % capacity]) for p in region]
                )
            if position >= seq_lens[request] - capacity:
                ring[base + position % capacity] = entries[request, position]

    def topk_regions(self, scores, current, topk, *, out, **_):
        for row, regions in enumerate(out):
            self.choose(scores[row].tolist(), int(current[row]), regions)

    def summary_select_prefill(self, query, weights, mean, table, starts, seq_lens, capacity, topk, *, out):
        groups, per_page = query.shape[1], mean.shape[1]
        out[:, :-1], out[:, -1] = -1, 0
        for row, request, position in ragged_rows(starts, seq_lens):
            summaries = np.zeros((capacity, 256))
            for column, page in enumerate(table[request, : -(-capacity // per_page)].tolist()):
                if 0 <= page < len(mean) and column * per_page < position // 8:
                    part = summaries[column * per_page :][:per_page]
                    part[:] = decode(mean[page, : len(part)].numpy(), E4M3)
            for group in range(groups):
                dots = numbers(query[row, group]) @ summaries[: max(position // 8, 0)].T
                scores = (numbers(weights[row, group]) @ np.maximum(dots, 0)).astype(f32)
                self.choose(scores.tolist(), position // 8, out[row * groups + group])

    def pool(self, mean, slot, entries):
        keys, logits = np.hsplit(np.stack([numbers(entry) for entry in entries]), 2)
        shares = np.exp(logits - logits.max())
        pooled = (shares * keys).sum(0) / np.maximum(shares.sum(0), f32(1e-20))
        store_fp8(mean[divmod(slot // 8, mean.shape[1])], self.round_pooled(pooled))

    def round_pooled(self, pooled):
        return rounded(pooled, torch.bfloat16)

    def rank(self, score, region):
        return score, -region

    def choose(self, scores, current, regions):
        candidates, k = range(min(current, len(scores))), len(regions) - 1
        best = sorted(candidates, key=lambda region: self.rank(scores[region], region), reverse=True)[:k]
        regions.copy_(torch.tensor([-1] * (k - len(best)) + sorted(best) + [current]))
