"""The simulator itself, on kernels written in LLVM IR. test_amd_triton.py checks its lane layouts."""

import struct

import numpy as np
import pytest

from tests.amd.wavesim import Fault, GlobalMemory, Kernel

LANE = np.arange(64)


def run(body, threads=64, groups=1, arch="gfx950", lds=0):
    """`body` computes the i32 `%r` from the thread id `%t`. Returns each workgroup's results."""
    ir = f"""
@lds = external addrspace(3) global [512 x i8], align 16
define amdgpu_kernel void @test(ptr addrspace(1) %out) {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  %group = call i32 @llvm.amdgcn.workgroup.id.x()
  %first = mul i32 %group, {threads}
  %place = add i32 %first, %t
  %mine = getelementptr i32, ptr addrspace(1) %out, i32 %place
{body}
  store i32 %r, ptr addrspace(1) %mine, align 4
  ret void
}}"""
    out, memory = np.full((groups, threads), 7, np.int32), GlobalMemory()
    memory.grant(out.ctypes.data, out.nbytes)
    Kernel(ir, arch).launch((groups, 1, 1), threads, [struct.pack("Q", out.ctypes.data)], memory, lds)
    return out


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("%n = sub i32 -7, %t\n%r = sdiv i32 %n, 2", -((7 + LANE) // 2)),
        ("%n = sub i32 -7, %t\n%r = srem i32 %n, 5", -((7 + LANE) % 5)),
        ("%n = sub i32 -7, %t\n%r = ashr i32 %n, 1", (-7 - LANE) >> 1),
        ("%r = lshr i32 -1, 28", 15),
        ("%c = icmp ult i32 %t, -1\n%r = sext i1 %c to i32", -1),
        ("%c = icmp slt i32 %t, -1\n%r = zext i1 %c to i32", 0),
        (
            "%r = call i32 @llvm.cttz.i32(i32 %t, i1 false)",
            [32, *((t & -t).bit_length() - 1 for t in range(1, 64))],
        ),
        ("%r = call i32 @llvm.ctlz.i32(i32 %t, i1 false)", [32 - t.bit_length() for t in range(64)]),
        (
            "%b = fptrunc float 1.01171875 to bfloat\n%h = bitcast bfloat %b to i16\n%r = zext i16 %h to i32",
            0x3F82,
        ),
        (
            "%m = call float @llvm.maxnum.f32(float +qnan, float -inf)\n%r = bitcast float %m to i32",
            -0x800000,
        ),
        (
            f"%r = call i32 @llvm.amdgcn.perm(i32 {0x44332211}, i32 {0x88776655}, i32 {0x0D0C0307})",
            0xFF008844 - 2**32,
        ),
        (
            "%r = call i32 @llvm.amdgcn.update.dpp.i32(i32 -5, i32 %t, i32 312, i32 15, i32 15, i1 false)",
            [-5, *range(63)],
        ),
        ("%r = call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 41)", 41),
        ("%b = mul i32 %t, 12\n%r = call i32 @llvm.amdgcn.ds.bpermute(i32 %b, i32 %t)", LANE * 3 % 64),
        ("%r = load i32, ptr addrspace(3) @lds", -1),
    ],
)
def test_instruction(body, want):
    assert (run(body) == want).all()


def test_workgroups_beyond_one_batch_have_their_own_ids():
    assert (run("%r = add i32 %place, 0", threads=128, groups=300).ravel() == np.arange(128 * 300)).all()


def test_lanes_leave_a_loop_one_by_one_and_meet_again():
    """Lane t counts the lanes still in the loop, t + 1 times. The exit comes first in the text."""
    sums = run("""
  br label %loop
after:
  %all = call i64 @llvm.amdgcn.ballot.i64(i1 true)
  %whole = icmp eq i64 %all, -1
  %r = select i1 %whole, i32 %sum, i32 -1
  br label %end
loop:
  %i = phi i32 [ 0, %entry ], [ %next, %loop ]
  %so_far = phi i32 [ 0, %entry ], [ %sum, %loop ]
  %here = call i64 @llvm.amdgcn.ballot.i64(i1 true)
  %count = call i64 @llvm.ctpop.i64(i64 %here)
  %narrow = trunc i64 %count to i32
  %sum = add i32 %so_far, %narrow
  %next = add i32 %i, 1
  %done = icmp eq i32 %i, %t
  br i1 %done, label %after, label %loop
end:""")
    assert (sums == (64 - LANE).cumsum()).all()


def test_a_buffer_load_past_the_end_gives_zero():
    loaded = run("""
  %buffer = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc(ptr addrspace(1) %out, i16 0, i64 40, i32 0)
  %byte = mul i32 %t, 4
  %r = call i32 @llvm.amdgcn.raw.ptr.buffer.load.i32(ptr addrspace(8) %buffer, i32 %byte, i32 0, i32 0)""")
    assert (loaded == np.where(LANE < 10, 7, 0)).all()


BARRIER = "call void @llvm.amdgcn.s.barrier()"


def exchange(distance, between, after=""):
    return f"""
  %own = getelementptr i32, ptr addrspace(3) @lds, i32 %t
  %partner = xor i32 %t, {distance}
  %other = getelementptr i32, ptr addrspace(3) @lds, i32 %partner
  store i32 %place, ptr addrspace(3) %own
  {between}
  %r = load i32, ptr addrspace(3) %other
  {after}"""


@pytest.mark.parametrize(("distance", "between"), [(1, ""), (64, BARRIER)])
def test_lds_needs_a_barrier_only_between_waves(distance, between):
    assert (
        run(exchange(distance, between), threads=128, groups=2).ravel() == np.arange(256) ^ distance
    ).all()


def test_lds_atomics_give_each_lane_its_own_count():
    counts = run("%r = atomicrmw add ptr addrspace(3) @lds, i32 1 monotonic, align 4", threads=128)
    assert sorted(counts[0]) == list(range(-1, 127))


def only_below(limit, body):
    return f"""
  %in = icmp ult i32 %t, {limit}
  br i1 %in, label %some, label %all
some:
  {body}
  br label %all
all:"""


PRODUCT = (
    "%p = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8"
    "(i64 0, i64 0, <4 x float> zeroinitializer, i32 0, i32 0, i32 0)"
)
FAULTS = [
    (exchange(64, ""), "LDS race"),
    (exchange(64, BARRIER, "store i32 0, ptr addrspace(3) %own"), "LDS race"),
    (exchange(128, BARRIER), "past the 512 bytes"),
    (
        "%past = getelementptr i8, ptr addrspace(1) %mine, i32 1\n%r = load i32, ptr addrspace(1) %past",
        "read .* outside",
    ),
    ("%r = add i32 %t, 0\nstore i32 0, ptr addrspace(1) null", "write .* outside"),
    (only_below(64, BARRIER), "only some waves"),
    (only_below(63, PRODUCT), "only some lanes"),
    (only_below(5, "%r = call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 5)"), "not active"),
    ("%r = call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 %t)", "disagree on a scalar"),
    ("%r = call i32 @llvm.amdgcn.s.getreg(i32 0)", "no model of llvm.amdgcn.s.getreg"),
    ('%r = call i32 asm "v_mov_b32 $0, 1", "=v"()', "inline assembly"),
]


@pytest.mark.parametrize(("body", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_fault(body, message):
    with pytest.raises(Fault, match=message):
        run(body, threads=128)


def test_a_kernel_that_does_not_end(monkeypatch):
    monkeypatch.setattr("tests.amd.wavesim.machine._MOST_STEPS", 100)
    with pytest.raises(Fault, match="does not end"):
        run("br label %spin\nspin:\n%r = add i32 %t, 0\nbr i1 true, label %spin, label %end\nend:")


def test_lds_is_as_large_as_on_the_card():
    run("%r = add i32 %t, 0", arch="gfx950", lds=64 * 1024)
    with pytest.raises(Fault, match="more than gfx942 has"):
        run("%r = add i32 %t, 0", arch="gfx942", lds=64 * 1024)
