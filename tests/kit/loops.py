"""What the ops need to be written as plain loops, which share no code with the reference.

They check it where no recorded call does, and `test_planted_faults.py` spoils them one rule at a time.
They take only values that are in range.
"""

import itertools
import math

import numpy as np
import torch

import dispatch

FP8 = torch.float8_e4m3fn
E4M3 = np.array([(byte % 8 + 8 * (byte >= 8)) * 2.0 ** (max(byte // 8, 1) - 10) for byte in range(127)])
f32 = np.float32


def encode(values, magnitudes):
    """The codes of a sign-and-magnitude format: saturating, with ties to the even code."""
    size = np.abs(values)
    above = np.searchsorted(magnitudes, size).clip(1, len(magnitudes) - 1)
    middle = (magnitudes[above - 1] + magnitudes[above]) / 2
    code = np.where(size == middle, above - above % 2, above - (size < middle))
    return (code + np.signbit(values) * sign_bit(magnitudes)).astype(np.uint8)


def decode(codes, magnitudes):
    sign = sign_bit(magnitudes)
    return np.append(magnitudes, math.nan)[codes % sign] * np.where(codes < sign, 1, -1)


def sign_bit(magnitudes):
    return 1 << (len(magnitudes) - 1).bit_length()


def numbers(tensor):
    return tensor.detach().float().numpy()


def rounded(values, dtype):
    return numbers(torch.from_numpy(np.array(values, f32)).to(dtype))


def store_fp8(target, values):
    target.view(torch.uint8).copy_(torch.from_numpy(encode(values, E4M3)))


def ragged_rows(starts, seq_lens):
    """Each row, with its request and its position there."""
    for request, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        for row in range(start, end):
            yield row, request, int(seq_lens[request]) - (end - row)


class Loops:
    @classmethod
    def backend(cls):
        loops, quietly = cls(), np.errstate(all="ignore")
        ops = {op: quietly(getattr(loops, op)) for op in dispatch.ops.__all__ if hasattr(loops, op)}
        return dispatch.Backend(name="loops", priority=-1, ops=ops)
