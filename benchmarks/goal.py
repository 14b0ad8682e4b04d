"""The goal for a workload: twice the peer's speed, or the hardware's limit where that comes first."""

from dispatch.bench import Hardware

_WITH_EITHER_CACHE = {
    "index_score_decode": {
        "requests=1 context=128K heads=4 query_len=1": 8.6,
        "requests=8 context=32K heads=1 query_len=4": 13.6,
        "requests=64 context=1M heads=1 query_len=4 ragged": 151.0,
        "requests=32 context=128K heads=1 query_len=4 shared=120K": 55.6,
    },
    "index_select_decode": {
        "requests=1 context=128K heads=4 query_len=1": 12.1,
        "requests=8 context=32K heads=1 query_len=4": 16.7,
        "requests=32 context=128K heads=1 query_len=4": 184.0,
        "requests=32 context=128K heads=4 query_len=4": 187.0,
        "requests=256 context=8K heads=1 query_len=1": 93.3,
    },
    "index_score_prefill": {
        "tokens=512 context=128K heads=1": 16.3,
        "tokens=8K context=8K heads=4": 32.5,
        "tokens=8K context=128K heads=1": 201.0,
        "tokens=8K context=128K heads=4": 780.0,
    },
}
_RIVALS = {
    **{f"{op} {cache}": times for op, times in _WITH_EITHER_CACHE.items() for cache in ("nvfp4", "fp8")},
    "index_topk_decode": {
        "requests=1 context=128K heads=4 query_len=1": 2.8,
        "requests=8 context=32K heads=1 query_len=4": 1.8,
        "requests=32 context=128K heads=1 query_len=4": 3.0,
        "requests=32 context=128K heads=4 query_len=4": 7.7,
        "requests=256 context=8K heads=1 query_len=1": 2.0,
        "requests=4 context=1M heads=1 query_len=4": 12.3,
    },
    "index_topk_prefill": {
        "tokens=512 context=128K heads=1": 7.7,
        "tokens=8K context=128K heads=1": 92.0,
        "tokens=8K context=128K heads=4": 359.0,
    },
    "summary_scores_decode": {"requests=64 context=1M groups=1 query_len=1 ragged": 122.0},
    "topk_regions": {
        "rows=1 regions=16K": 8.2,
        "rows=32 regions=16K": 9.7,
        "rows=128 regions=16K": 11.8,
        "rows=256 regions=1K": 8.2,
        "rows=4 regions=128K": 9.7,
        "rows=2K regions=16K": 83.4,
    },
    "ple_gate": {"tokens=32": 3.2, "tokens=256": 11.3},
    "ple_conv": {"prefill requests=4 query_len=2K": 406.0},
    "ple_gate_conv": {"prefill requests=4 query_len=2K": 698.0},
}
RIVALS_ON_H100 = {f"{start} {shape}": us for start, times in _RIVALS.items() for shape, us in times.items()}
"""Microseconds by workload, where FlashInfer 0.7.8, SGLang 1.0.1 or tokenspeed-kernel 0.1.4 beats the peer
at about the same job. They come from one separate run on an H100 80GB HBM3, and are not measured here."""


def best_us(workload: str, peer_us: float, hardware: Hardware) -> float:
    return min(peer_us, RIVALS_ON_H100.get(workload, peer_us)) if "H100" in hardware.name else peer_us


def goal_us(peer: float, best: float, floor: float) -> float:
    ambition, reachable = min(peer / 2, 2 * floor + 10), 1.1 * floor + 1.5
    return min(max(ambition, reachable), best)
