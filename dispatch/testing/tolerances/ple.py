"""Tolerances of the PLE ops."""

from .._tolerance import Answer, tolerance
from ..expectations import LEAST_FLIPS, Exact, Rounded


@tolerance("exact", "ple_ngram_ids", overwritten=("output",))
def _ngram_ids(answer: Answer) -> dict[str, Exact]:
    return {}


@tolerance("rounded; the state is exact", "ple_conv")
def _conv(answer: Answer) -> dict[str, Exact]:
    want = answer.after["residual"]
    return {"residual": Rounded(want=want, dtype=want.dtype, computed=answer.changed_rows("residual"))}


@tolerance("rounded", "ple_gate", "ple_gate_conv", overwritten=("output", "normed_output"))
def _gate(answer: Answer) -> dict[str, Exact]:
    call = answer.arguments
    # One flipped rounding of a gate moves a stream's whole row, and each row that a tap carries it to.
    reach = call.value.shape[1] * (call.conv_weights.shape[1] if hasattr(call, "conv_weights") else 1)
    return {
        name: Rounded(
            want=want,
            dtype=call.key.dtype,
            computed=answer.changed_rows(name, axis=1),
            axis=1,
            spare_cells=LEAST_FLIPS * reach,
        )
        for name, want in answer.after.items()
    }
