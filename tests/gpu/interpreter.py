"""Makes Triton's interpreter closer to a card, and quicker. All of it patches Triton's private API."""

import ctypes
import dataclasses
import functools
import sys

import numpy as np
import torch

# Tensor cores add this many products at a time, and truncate each sum.
TERMS_PER_SUM = 16
LAUNCHERS = ("bures_ops.kernels", "bures_ops.backends.triton", "bures_ops.backends.cu")


@functools.cache
def install():
    """Call before the first kernel runs. Does nothing where kernels are compiled, or Triton is missing."""
    try:
        import triton
        from triton.runtime import interpreter
    except ImportError:
        return
    if triton.knobs.runtime.interpret:
        _model_tensor_cores(interpreter)
        _allow_run_time_loop_bounds(interpreter)
        _poison_new_tensors()
        _skip_repeated_work(interpreter)
        _remember_types(triton.language.core)


def tf32(array):
    return (array.view(np.int32) & -8192).view(np.float32)


def _toward_zero(exact):
    """float64 to float32, by dropping the low bits."""
    return (exact.view(np.int64) & -(2**29)).view(np.float64)


def _model_tensor_cores(interpreter):
    plain = interpreter.InterpreterBuilder.create_dot

    def dot(self, a, b, total, precision, *rest):
        left, right = a.data, b.data
        if left.dtype == np.float64 or (left.dtype == np.float32 and precision.name != "TF32"):
            return plain(self, a, b, total, precision, *rest)
        if left.dtype == np.float32:
            left, right = tf32(left), tf32(right)
        left, right, exact = (array.astype(np.float64) for array in (left, right, total.data))
        for start in range(0, left.shape[-1], TERMS_PER_SUM):
            terms = slice(start, start + TERMS_PER_SUM)
            exact = _toward_zero(exact + left[..., terms] @ right[..., terms, :])
        return interpreter.TensorHandle(exact.astype(np.float32), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _allow_run_time_loop_bounds(interpreter):
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _poison_new_tensors():
    """An element that a kernel forgets to write must not pass as zero. Launchers allocate by `new_empty`."""
    new_empty = torch.Tensor.new_empty

    @functools.wraps(new_empty)
    def poisoned(self, *arguments, **options):
        tensor = new_empty(self, *arguments, **options)
        if sys._getframe(1).f_globals["__name__"].startswith(LAUNCHERS) and tensor.device.type == "cpu":
            # NaN in every float type, and an index far out of range.
            ctypes.memset(tensor.data_ptr(), 0xFF if tensor.is_floating_point() else 0x7F, tensor.nbytes)
        return tensor

    torch.Tensor.new_empty = poisoned


def _skip_repeated_work(interpreter):
    builder = interpreter.interpreter_builder
    # These checks take half the time, and their outcome is dropped unless Triton's debug mode is on.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _memoised_by_name(interpreter._get_np_dtype)

    patch_language, changes = interpreter._patch_lang, []

    def patch_from_record(function):
        """Triton searches its whole language for what to patch, at every launch and every nested call."""
        scope = interpreter._LangPatchScope()
        if not changes:
            found = patch_language(_sees_both_languages())
            changes.extend((owner, name, vars(owner)[name]) for owner, name, _ in found._changes)
            found.restore()
        for change in changes:
            scope.set_attr(*change)
        return scope

    interpreter._patch_lang = patch_from_record
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


def _remember_types(core):
    """Every intermediate value builds its type and its shape anew, which takes half of the remaining time."""
    build_type, build_tensor = core.block_type.__init__, core.tensor.__init__
    types, tensors = {}, {}

    def init_type(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            build_type(self, element, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def init_tensor(self, handle, type):
        key = type.scalar.name, id(getattr(type, "shape", None))  # `types` keeps each shape alive
        if key not in tensors:
            build_tensor(self, None, type)
            tensors[key] = vars(self).copy()
        vars(self).update(tensors[key], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = init_type, init_tensor


def _sees_both_languages():
    import triton.language as tl

    return type("Function", (), {"__globals__": {"tl": tl, "core": tl.core}})


def _memoised_by_name(convert):
    known = {}

    def memoised(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = convert(dtype)
        return known[name]

    return memoised
