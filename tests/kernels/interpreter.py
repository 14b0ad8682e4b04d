"""Runs the nvidia backend on CPU tensors, in Triton's interpreter, with the interpreter's faults mended.

Triton decides between compiling and interpreting when it is imported, so `backend()` must come first.
"""

import dataclasses
import os
import types
import warnings

import numpy as np
import torch
from dispatch_backends.common import triton_implementations

import dispatch

NAME = "nvidia-interpreted"


def backend():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    _mend_number_formats(interpreter)
    _mend_scalars(interpreter)
    _patch_language_once(interpreter)
    _skip_repeated_work(interpreter)
    return dispatch.Backend(
        name=NAME,
        priority=-1,
        ops=triton_implementations(),
        unsupported=lambda device: None if device.type == "cpu" else "the interpreter runs on the CPU",
    )


def _mend_number_formats(interpreter):
    """The interpreter truncates to bf16, misrounds FP8, and computes on the bits of both as integers."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    formats = {
        tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
        tl.bfloat16: (torch.bfloat16, np.int16),
        tl.float16: (torch.float16, np.float16),
        tl.float32: (torch.float32, np.float32),
        tl.float64: (torch.float64, np.float64),
    }

    def convert(source, target):
        dtype, carrier = formats[source.dtype.scalar]
        values = torch.from_numpy(np.array(source.data).view(carrier)).view(dtype)
        if target.scalar == tl.float8e4nv:
            values = values.float().clamp(-448, 448)
        converted = values.to(formats[target.scalar][0]).contiguous().view(torch.uint8).numpy()
        return handle(converted.view(interpreter._get_np_dtype(target.scalar)), target.scalar)

    def widened(operand):
        return convert(operand, tl.float32) if operand.dtype.scalar in formats else operand

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return plain_binary_op(self, left, right, op)
        result = plain_binary_op(self, widened(left), widened(right), op)
        return result if result.data.dtype == bool else convert(result, tl.bfloat16)

    def dot(self, a, b, accumulator, *_):
        product = np.matmul(widened(a).data.astype(np.float64), widened(b).data.astype(np.float64))
        return handle((product + accumulator.data).astype(accumulator.data.dtype), accumulator.dtype.scalar)

    plain_binary_op = builder.binary_op
    builder.binary_op, builder.create_dot = binary_op, dot
    builder.create_fp_ext = builder.create_fp_trunc = lambda self, source, target: convert(source, target)
    builder.create_fp_to_fp = lambda self, source, target, rounding: convert(source, target)
    # A GPU's maximum and minimum ignore a NaN.
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)


def _mend_scalars(interpreter):
    """Give scalars the types that a launch gives them, and let them bound a loop."""
    from dispatch_backends.common.launch import View

    tl = interpreter.tl
    plain_patch, plain_convert = interpreter._patch_lang_tensor, interpreter._implicit_cvt

    def patch_tensor(tensor, scope):
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert(argument):
        if isinstance(argument, View):
            return View(plain_convert(argument.ptr), tuple(map(convert, map(np.int64, argument.strides))))
        if isinstance(argument, np.generic):
            dtype = getattr(tl, argument.dtype.name)
            return tl.tensor(interpreter.TensorHandle(np.array([argument]), dtype), dtype)
        return plain_convert(argument)

    def run(self, *arguments, **options):
        kinds = [self.fn.__annotations__.get(name) for name in self.arg_names]
        typed = {tl.int32: np.int32, tl.int64: np.int64, tl.float32: np.float32}
        arguments = [typed[k](a) if k in typed else a for k, a in zip(kinds, arguments, strict=False)]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return plain_run(self, *arguments, **options)

    def to_tensor(self, value, *options, **named):
        """A constant plus a tensor comes as a constant that holds the sum."""
        held = value.value if type(value) is tl.constexpr else value
        return held if type(held) is tl.tensor else plain_to_tensor(self, value, *options, **named)

    plain_run, plain_to_tensor = interpreter.GridExecutor.__call__, interpreter.TritonSemantic.to_tensor
    interpreter.TritonSemantic.to_tensor = to_tensor
    interpreter._patch_lang_tensor, interpreter._implicit_cvt = patch_tensor, convert
    interpreter.GridExecutor.__call__ = run
    interpreter.InterpreterBuilder.get_all_ones_value = lambda self, kind: interpreter.TensorHandle(
        ~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar
    )


def _patch_language_once(interpreter):
    """Once for each launch. The interpreter does it for each call of a helper, which is most of its time."""
    plain_patch = interpreter._patch_lang
    uses_everything = types.SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core})
    interpreter._patch_lang = lambda function: plain_patch(uses_everything)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


def _skip_repeated_work(interpreter):
    """The interpreter derives the same types for every operation, and overflow checks that it never uses."""
    block_type, tensor, builder = (
        interpreter.tl.block_type,
        interpreter.tl.tensor,
        interpreter.interpreter_builder,
    )
    plain_block_init, plain_tensor_init, blocks, tensors = block_type.__init__, tensor.__init__, {}, {}

    plain_numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = plain_numpy_type(kind)
        return numpy_types[kind.name]

    def block_init(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            plain_block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor_init(self, handle, type):
        if type.name not in tensors:
            plain_tensor_init(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    block_type.__init__, tensor.__init__ = block_init, tensor_init
    interpreter._get_np_dtype = numpy_type
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
