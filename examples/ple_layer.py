"""Serve Qwen4Exp's PLE layer through `ple_ngram_ids` and `ple_gate_conv`, and compare with `transformers`.

pip install transformers
python examples/ple_layer.py
"""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer

import dispatch

EOS = 2


class ServedPLE:
    """The layer's weights, and what an engine keeps between steps for each request's slot.

    Slot 0 is the null slot, so requests get slots from 1 on.
    """

    def __init__(self, layer: Qwen4ExpTextPLELayer, slots: int) -> None:
        self.layer, self.ngrams = layer, layer.ple_embedding
        self.taps = layer.conv1d.weight.squeeze(1)
        # The ops take any strides, and are fastest with the channels innermost.
        self.conv_state = self.taps.new_empty(slots, layer.short_conv_state_len, len(self.taps)).mT
        self.recent_ids = torch.full((slots, self.ngrams.context_len), EOS, device=self.taps.device)
        self.started = torch.zeros(slots, dtype=torch.bool, device=self.taps.device)

    def step(self, new_ids: Mapping[int, Tensor], hidden: Tensor) -> Tensor:
        """`hidden` plus the layer's output, for each slot's new tokens, laid end to end."""
        layer, ngrams = self.layer, self.ngrams
        counts = [len(ids) for ids in new_ids.values()]
        starts = torch.tensor([0, *itertools.accumulate(counts)], device=hidden.device)
        slots = torch.tensor(list(new_ids), device=hidden.device)

        table_rows = dispatch.ops.ple_ngram_ids(
            torch.cat(list(new_ids.values())),
            starts,
            self.recent_ids[slots],
            ngrams.layer_multipliers,
            ngrams.ngram_heads_vocab_sizes,
            ngrams.ngram_heads_offsets,
            EOS,
            ngrams.heads_per_ngram,
        )
        embeddings = ngrams.ngram_embedding(table_rows).flatten(1)
        output = dispatch.ops.ple_gate_conv(
            layer.key_proj(embeddings),
            layer.value_proj(embeddings),
            hidden,
            layer.norm_key.weight,
            layer.norm_query.weight,
            layer.norm_conv.weight,
            layer.norm_key.eps,
            self.conv_state,
            self.taps,
            slots,
            mode="decode" if set(counts) == {1} else "prefill",
            dilation=layer.conv1d.dilation[0],
            query_start_loc=starts,
            has_initial_states=self.started[slots],
        )

        # The op has updated the convolution's state. The rest is the engine's to keep.
        self.started[slots] = True
        for slot, ids in new_ids.items():
            self.recent_ids[slot] = torch.cat([self.recent_ids[slot], ids])[-ngrams.context_len :]
        return output


def tiny_layer() -> Qwen4ExpTextPLELayer:
    config = Qwen4ExpTextConfig(
        vocab_size=100, hidden_size=48, ple_embed_dim=32, ngram_vocab_size_base=500, eos_token_id=EOS
    )
    layer = Qwen4ExpTextPLELayer(config, layer_idx=0, ple_layer_index=0)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return layer.bfloat16()


@torch.no_grad()
def compare(device: torch.device) -> tuple[Tensor, Tensor]:
    """Our result and that of `transformers`, for two requests: a prompt in two chunks, then decode steps."""
    torch.manual_seed(0)
    layer = tiny_layer().to(device)
    steps = [{1: 13, 2: 2}, {1: 4, 2: 10}, *[{2: 1, 1: 1}] * 4]  # How many new tokens each slot gets.
    ids, hidden, ours, theirs = {}, {}, {}, {}
    for slot in 1, 2:
        length = sum(step[slot] for step in steps)
        ids[slot] = torch.randint(100, (length,), device=device)
        ids[slot][[1, 6, 7, 12, length - 3]] = EOS
        hidden[slot] = torch.randn(length, layer.conv1d.in_channels, device=device).bfloat16()
        theirs[slot] = hidden[slot] + layer(hidden[slot][None], ids[slot][None], None)[0]
        ours[slot] = hidden[slot][:0]

    served = ServedPLE(layer, slots=3)
    for step in steps:
        new = {slot: slice(len(ours[slot]), len(ours[slot]) + count) for slot, count in step.items()}
        output = served.step(
            {slot: ids[slot][span] for slot, span in new.items()},
            torch.cat([hidden[slot][span] for slot, span in new.items()]),
        )
        for slot, rows in zip(step, output.split(list(step.values())), strict=True):
            ours[slot] = torch.cat([ours[slot], rows])
    return torch.cat(list(ours.values())), torch.cat(list(theirs.values()))


if __name__ == "__main__":
    ours, theirs = compare(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(f"{int((ours == theirs).sum())} of {ours.numel()} values are the same as in transformers")
