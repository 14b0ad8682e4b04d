"""What the parity matrix does not show of the FlyDSL kernels: their machine code, traffic and warm-up.

The faults planted here prove that the matrix would notice them.
"""

import contextlib
import os
import re

import pytest
import torch

import dispatch
from dispatch.ops.minimax_m3 import NVFP4_PAGE_BYTES
from dispatch.testing import cases_of, check_case, make_case
from dispatch.testing.cases import index_score

fx = pytest.importorskip("flydsl.expr")

from dispatch_backends.amd.fly import decode_plan, integers, launch, memory, nvfp4, score_decode, topk, wave  # noqa: E402

from tests.amd import isa  # noqa: E402
from tests.amd.simulated import CARDS, GFX942, GFX950  # noqa: E402
from tests.amd.wavesim import Fault  # noqa: E402

SCORE, TOPK = "index_score_decode", "index_topk_decode"
LAUNCHERS = score_decode._launch, topk._launch_decode, topk._launch_prefill


@pytest.fixture(params=CARDS, ids=lambda card: card.arch)
def card(request):
    return request.param


@pytest.fixture
def nothing_compiled(monkeypatch):
    for launcher in LAUNCHERS:
        monkeypatch.setattr(launcher, "_compiled", {})


@contextlib.contextmanager
def using(card):
    with dispatch.registered(card.backend()) as backend, dispatch.use(backend.name):
        yield backend.name


def named(op, name):
    return next(case for case in cases_of(op) if case.name == name)


def arguments(case):
    return case.arguments(torch.device("cpu"))[0]


def machine_code(card, op, case):
    with using(card):
        dispatch.op(op, **arguments(named(op, case)))
    return isa.Listing(card.flydsl.launched.isa)


@pytest.mark.parametrize(
    ("op", "case"),
    [(SCORE, "nvfp4-cache-fp8-query"), (SCORE, "int64-strided-metadata"), ("index_score_push_cp", "4-ranks")],
)
def test_the_scorer_streams_pages_into_the_matrix_units(card, op, case):
    code = machine_code(card, op, case)
    page = code.loop_holding("buffer_load_dwordx4")
    print(f"{card.arch}: {code}; {page.summary()} for each page")
    product, count = {
        "gfx942": ("v_mfma_f32_16x16x32_fp8_fp8", 32),
        "gfx950": ("v_mfma_f32_16x16x128_f8f6f4", 8),
    }[card.arch]
    assert code.spills == 0
    assert code.field("vgpr_count") <= 168, "fewer than three waves would fit a SIMD"
    assert page.count(product) == count
    assert page.count("buffer_load_dwordx4 .* nt$") == 8
    assert page.count("v_perm_b32") == (192 if card.arch == "gfx942" else 64)
    assert page.count("global_store_dword") == 1
    assert min(map(int, re.findall(r"vmcnt\((\d+)\)", page.text))) >= 12, "the next page is not in flight"
    assert ".amdhsa_float_denorm_mode_32 3" in code.text, "the key table needs subnormal products"


@pytest.mark.parametrize("op", [TOPK, "index_topk_prefill"])
@pytest.mark.parametrize("case", ["random", "int64-strided-metadata"])
def test_the_top_k_stays_in_registers(card, op, case):
    code = machine_code(card, op, case)
    print(f"{card.arch}: {code}; {code.loop_holding('buffer_load_dword').summary()} in the loop over chunks")
    assert code.spills == code.field("group_segment_fixed_size") == 0
    assert code.count("buffer_load_dword") == 32
    assert code.count(".*wave_shr:1") == 32
    assert code.count("global_store_dword") == 1


@pytest.mark.parametrize(("requests", "query_len", "pages_read"), [(16, 1, 1), (17, 1, 2), (8, 4, 2)])
def test_a_shared_page_is_read_once_for_each_group(card, requests, query_len, pages_read):
    blocks = 5
    shared = index_score.same_row([blocks * 128] * requests)
    call = arguments(make_case(SCORE, "shared", index_score.decode, query_len=query_len, **shared))
    with using(card):
        dispatch.op(SCORE, **call)
    assert card.memory.bytes_read[call["index_cache"].data_ptr()] == pages_read * blocks * NVFP4_PAGE_BYTES


def test_a_forced_block_is_not_read(card):
    call = arguments(make_case(SCORE, "forced", index_score.decode, lengths=[700], forced=(1, 2)))
    with using(card):
        dispatch.op(SCORE, **call)
    assert card.memory.bytes_read[call["index_cache"].data_ptr()] == 3 * NVFP4_PAGE_BYTES


def test_a_batch_past_the_grid_of_hip_is_refused():
    rows = 2**26
    score, counts = torch.zeros(()).expand(1, rows, 1), torch.ones((), dtype=torch.int32).expand(rows)
    blocks = torch.empty(1, rows, 1, dtype=torch.int32)
    with using(GFX950), pytest.raises(ValueError, match=f"needs {rows} programs, but must need at most"):
        dispatch.op("index_topk_prefill", score, blocks, max_seq_len=1, num_valid_pages=counts)


def test_a_wave_with_more_blocks_than_lanes():
    case = make_case(
        SCORE, "long", index_score.decode, lengths=[270 * 128 - 9] + [5] * 7, pool=20, forced=(1, 1)
    )
    with using(GFX950) as backend:
        assert check_case(case, backend) < 1e-6


def test_every_scale_and_code_gives_the_exact_key(card):
    """Query row d picks dimension d. All tokens of a page are alike, and its 8 groups have 8 scales."""
    scales = torch.arange(256, dtype=torch.uint8).view(32, 1, 8)
    scales = scales.where(scales & 0x7F != 0x7F, 0).expand(-1, 128, -1)
    codes = torch.tensor([0x10 + 0x22 * pair for pair in range(8)], dtype=torch.uint8).repeat(32, 1024)
    call = {
        "q_idx": torch.eye(128).to(torch.float8_e4m3fn)[None],
        "index_cache": torch.cat([codes, scales.flatten(1)], 1).view(32, 128, 72),
        "block_table": torch.arange(32, dtype=torch.int32)[None],
        "seq_lens": torch.tensor([4096], dtype=torch.int32),
    }
    rest = {"init_blocks": 0, "local_blocks": 0, "query_len": 1, "max_seq_len": 4096}
    got, want = torch.empty(2, 128, 1, 32)
    with using(card):
        dispatch.op(SCORE, score=got, **call, **rest)
    dispatch.op(SCORE, score=want, **call, **rest)
    assert torch.equal(got, want) and want.abs().max() == 448


def test_a_warm_up_compiles_once_for_all_sizes_and_launches_nothing(nothing_compiled):
    op, runtime, environment = "index_select_decode", GFX950.flydsl, dict(os.environ)
    with using(GFX950):
        runtime.launched, before = None, len(runtime.builds)
        dispatch.warmup(op, **arguments(named(op, "no-requests")))
        assert (len(runtime.builds) - before, runtime.launched) == (2, None)
        for case in "k5", "unaligned", "20-sharers":
            dispatch.op(op, **arguments(named(op, case)))
    assert len(runtime.builds) - before == 2
    assert dict(os.environ) == environment


def test_the_target_is_the_card_whatever_the_environment_says(nothing_compiled, monkeypatch):
    monkeypatch.setenv("ARCH", "x86_64")
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    assert re.search(r"amdgcn_target .*gfx950", machine_code(GFX950, TOPK, "random").text)
    assert (os.environ["ARCH"], os.environ["FLYDSL_GPU_ARCH"]) == ("x86_64", "gfx942")


@pytest.mark.skipif(bool(torch.version.hip), reason="the HIP runtime is here")
def test_a_flydsl_built_for_another_rocm_is_an_error_and_no_abort():
    with pytest.raises(OSError, match="libamdhip64"):
        launch._load_hip_runtime()


def _address_in_32_bits(view, *index):
    return view.address + fx.Int64(fx.Int32(memory.address_of(view, *index) - view.address))


def _unclamped(view, highest, *index):
    return memory.load(view, *index)


def _truncated_product(scale, magnitude):
    return integers.least(
        ((scale << 20).bitcast(fx.Float32) * float(magnitude)).bitcast(fx.Int32) >> 20, 0x7E
    )


def _key_of_bits(score):
    bits = score.bitcast(fx.Int32)
    return fx.Uint32(bits ^ (bits >> 31 | -(2**31)))


PLAIN = "nvfp4-cache-fp8-query"
FAULTS = {
    "no barrier": (GFX950, SCORE, PLAIN, fx.gpu, "barrier", lambda: None, "LDS race"),
    "-0 in fnuz": (GFX942, SCORE, PLAIN, nvfp4, "_without_negative_zero", lambda word: word, "score"),
    "fnuz read as fn": (GFX942, SCORE, PLAIN, nvfp4, "true_size", lambda dot, _: dot, "score"),
    "query in plain order": (GFX950, SCORE, PLAIN, nvfp4, "query_operand", lambda words, _: words, "score"),
    "keys not rounded": (GFX950, SCORE, PLAIN, nvfp4, "_rounded_product", _truncated_product, "score"),
    "unmasked tail": (GFX950, SCORE, "round-a-page", score_decode, "_masked", lambda dots, _: dots, "score"),
    "32-bit pages": (
        GFX950,
        SCORE,
        "nvfp4-far-pages",
        score_decode,
        "address_of",
        _address_in_32_bits,
        "outside",
    ),
    "trusted pages": (
        GFX950,
        SCORE,
        "nvfp4-out-of-range-pages",
        decode_plan,
        "load_clamped",
        _unclamped,
        "outside",
    ),
    "ties to the smaller id": (GFX942, TOPK, "few-values", topk, "highest_lane", wave.lowest_bit, "topk_idx"),
    "NaN on top": (GFX942, TOPK, "nan", topk, "_key", _key_of_bits, "topk_idx"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(nothing_compiled, monkeypatch, fault):
    card, op, case, *patch, symptom = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with using(card) as backend, pytest.raises((AssertionError, Fault), match=symptom):
        check_case(named(op, case), backend)
