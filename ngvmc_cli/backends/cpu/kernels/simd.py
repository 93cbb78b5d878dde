"""One SIMD register of real or complex numbers as a numba value, because LLVM does not vectorise complex products.

A *packed* array holds such values: shape (vectors, width) if real, (vectors, 2, width) if complex, with the real
and imaginary parts apart. One kernel source then serves real and complex states, in single and double precision.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

REGISTER_BYTES = 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 32
DOUBLES_PER_REGISTER = REGISTER_BYTES // 8

_INDEX = ir.IntType(32)
_FUSE = ("contract",)
Parts = list[Any]  # [real] or [real, imaginary], as LLVM values


class SimdVector(types.Type):
    def __init__(self, real: types.Float, part_count: int) -> None:
        self.real, self.part_count = real, part_count
        self.width = REGISTER_BYTES * 8 // real.bitwidth
        self.register = ir.VectorType(ir.DoubleType() if real.bitwidth == 64 else ir.FloatType(), self.width)
        self.number = types.complex128 if part_count == 2 else types.float64
        super().__init__(f"Lanes({real}, {part_count})")


@register_model(SimdVector)
class SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: SimdVector) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.register, lanes.part_count))


class SimdEmitter:
    """Writes the LLVM instructions for one type of lanes."""

    def __init__(self, context: Any, builder: ir.IRBuilder, lanes: SimdVector) -> None:
        self.context, self.builder, self.vector_type = context, builder, lanes

    def split(self, value: Any) -> Parts:
        return cgutils.unpack_tuple(self.builder, value)

    def join(self, parts: Parts) -> Any:
        return cgutils.pack_array(self.builder, parts)

    def get_data_pointer(self, value_type: types.Array, array: Any) -> Any:
        return self.context.make_array(value_type)(self.context, self.builder, array).data

    def get_register_pointers(self, value_type: types.Array, array: Any, vector: Any) -> Parts:
        start = self.builder.bitcast(self.get_data_pointer(value_type, array), self.vector_type.register.as_pointer())
        first = self.builder.gep(start, [self.builder.mul(vector, vector.type(self.vector_type.part_count))])
        return [self.builder.gep(first, [_INDEX(part)]) for part in range(self.vector_type.part_count)]

    def get_element_pointers(self, value_type: types.Array, array: Any, index: Any) -> Parts:
        build, width = self.builder, self.vector_type.width
        if self.vector_type.part_count == 2:
            index = build.add(index, build.and_(index, index.type(-width)))
        first = build.gep(self.get_data_pointer(value_type, array), [index])
        return [build.gep(first, [_INDEX(part * width)]) for part in range(self.vector_type.part_count)]

    def from_number(self, value_type: types.Number, value: Any) -> Parts:
        value = self.context.cast(self.builder, value, value_type, self.vector_type.number)
        parts = cgutils.unpack_tuple(self.builder, value, 2) if self.vector_type.part_count == 2 else [value]
        return [self.context.cast(self.builder, part, types.float64, self.vector_type.real) for part in parts]

    def to_number(self, parts: Parts) -> Any:
        parts = [self.builder.fpext(part, ir.DoubleType()) for part in parts]
        return cgutils.make_anonymous_struct(self.builder, parts) if len(parts) == 2 else parts[0]

    def shuffle(self, register: Any, order: list[int], second: Any = None) -> Any:
        mask = ir.Constant(ir.VectorType(_INDEX, len(order)), order)
        return self.builder.shuffle_vector(register, second or register, mask)

    def add(self, a: Parts, b: Parts) -> Parts:
        return [self.builder.fadd(x, y, flags=_FUSE) for x, y in zip(a, b, strict=True)]

    def subtract(self, a: Parts, b: Parts) -> Parts:
        return [self.builder.fsub(x, y, flags=_FUSE) for x, y in zip(a, b, strict=True)]

    def scale(self, factor: Any, a: Parts) -> Parts:
        return [self.builder.fmul(factor, x, flags=_FUSE) for x in a]

    def multiply(self, a: Parts, b: Parts, addend: Parts | None = None) -> Parts:
        total = self.scale(a[0], b) if addend is None else self.add(self.scale(a[0], b), addend)
        return total if len(a) == 1 else self.add(self.scale(a[1], [self.builder.fneg(b[1]), b[0]]), total)

    def divide(self, a: Parts, b: Parts) -> Parts:
        if len(a) == 1:
            return [self.builder.fdiv(a[0], b[0])]
        conjugate = [b[0], self.builder.fneg(b[1])]
        one = ir.Constant(self.vector_type.register, [1.0] * self.vector_type.width)
        return self.scale(self.builder.fdiv(one, self.multiply(b, conjugate)[0]), self.multiply(a, conjugate))

    def reduce_lanes(self, value: Any, combine: Callable[[Parts, Parts], Parts]) -> Any:
        """Combine the lanes pairwise, in double precision."""
        width = self.vector_type.width
        parts = [self.builder.fpext(part, ir.VectorType(ir.DoubleType(), width)) for part in self.split(value)]
        while width := width // 2:
            low, high = ([self.shuffle(part, list(range(k, k + width))) for part in parts] for k in (0, width))
            parts = combine(low, high)
        return self.to_number([self.builder.extract_element(part, _INDEX(0)) for part in parts])


def get_vector_type(array: types.Array) -> SimdVector:
    return SimdVector(array.dtype, array.ndim - 1)


def bind_emitter(signature: Any, lanes: SimdVector, emit: Callable[..., Any]) -> Any:
    return signature, lambda context, builder, _, values: emit(SimdEmitter(context, builder, lanes), *values)


@intrinsic
def get_vector_width(_: Any, array: Any) -> Any:
    """The number of lanes in one vector of a packed array, as a constant."""
    lanes = get_vector_type(array)
    return bind_emitter(types.intp(array), lanes, lambda out, _: out.context.get_constant(types.intp, lanes.width))


@intrinsic
def load_vector(_: Any, array: Any, vector: Any) -> Any:
    def emit(out: SimdEmitter, data: Any, index: Any) -> Any:
        return out.join(
            [out.builder.load(pointer, align=4) for pointer in out.get_register_pointers(array, data, index)]
        )

    return bind_emitter(get_vector_type(array)(array, types.intp), get_vector_type(array), emit)


@intrinsic
def store_vector(_: Any, array: Any, vector: Any, value: Any) -> Any:
    def emit(out: SimdEmitter, data: Any, index: Any, item: Any) -> None:
        for part, pointer in zip(out.split(item), out.get_register_pointers(array, data, index), strict=True):
            out.builder.store(part, pointer, align=4)

    return bind_emitter(types.void(array, types.intp, get_vector_type(array)), get_vector_type(array), emit)


@intrinsic
def get_element(_: Any, array: Any, index: Any) -> Any:
    """One number of a packed array, counting through its lanes."""

    def emit(out: SimdEmitter, data: Any, index: Any) -> Any:
        return out.to_number([out.builder.load(pointer) for pointer in out.get_element_pointers(array, data, index)])

    return bind_emitter(get_vector_type(array).number(array, types.intp), get_vector_type(array), emit)


@intrinsic
def set_element(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(out: SimdEmitter, data: Any, index: Any, item: Any) -> None:
        for part, pointer in zip(
            out.from_number(value, item), out.get_element_pointers(array, data, index), strict=True
        ):
            out.builder.store(part, pointer)

    return bind_emitter(types.void(array, types.intp, value), get_vector_type(array), emit)


@intrinsic
def broadcast_scalar(_: Any, prototype: Any, value: Any) -> Any:
    """A number in every lane, with the type of the packed array `prototype`."""

    def emit(out: SimdEmitter, _: Any, number: Any) -> Any:
        zeros = ir.Constant(out.vector_type.register, None)
        first = [out.builder.insert_element(zeros, part, _INDEX(0)) for part in out.from_number(value, number)]
        return out.join([out.shuffle(part, [0] * out.vector_type.width) for part in first])

    return bind_emitter(get_vector_type(prototype)(prototype, value), get_vector_type(prototype), emit)


def _create_gather(run: int) -> Any:
    @intrinsic
    def gather(_: Any, prototype: Any, table: Any, start: Any, indices: Any, vector: Any) -> Any:
        """table.flat[start + indices[k]] for the k of one vector, from an ordinary complex array.

        The result has the precision of the packed array `prototype`, which must be no lower than the table's.
        The indices must count up by one within each `run` of them, which is then a single load.
        """
        lanes = SimdVector(prototype.dtype, 2)

        def emit(out: SimdEmitter, _: Any, data: Any, offset: Any, index_data: Any, index: Any) -> Any:
            build = out.builder
            piece = ir.VectorType(out.context.get_value_type(table.dtype.underlying_float), 2 * run)
            # Even 128-bit blocks go first, so that no shuffle below has to cross a block, which is slow with AVX2.
            order = sorted(range(lanes.width), key=lambda lane: lane // max(run, 128 // table.dtype.bitwidth) % 2)
            row = build.gep(out.get_data_pointer(table, data), [offset])
            first = build.gep(out.get_data_pointer(indices, index_data), [build.mul(index, index.type(lanes.width))])
            offsets = (build.load(build.gep(first, [_INDEX(lane)])) for lane in order[::run])
            pointers = (build.gep(row, [build.zext(entry, index.type)]) for entry in offsets)
            pieces = [build.load(build.bitcast(pointer, piece.as_pointer()), align=4) for pointer in pointers]
            while len(pieces) > 1:
                both = list(range(2 * pieces[0].type.count))
                pieces = [out.shuffle(low, both, high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
            parts = (
                out.shuffle(pieces[0], [2 * order.index(lane) + part for lane in range(lanes.width)]) for part in (0, 1)
            )
            return out.join([build.fpext(part, lanes.register) for part in parts])

        return bind_emitter(lanes(prototype, table, types.intp, indices, types.intp), lanes, emit)

    return gather


gather, gather_pairs = _create_gather(1), _create_gather(2)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, where `a` may be real and the others complex."""

    def emit(out: SimdEmitter, *values: Any) -> Any:
        return out.join(out.multiply(*map(out.split, values)))

    return bind_emitter(c(a, b, c), c, emit)


@intrinsic
def sum_lanes(_: Any, a: Any) -> Any:
    return bind_emitter(a.number(a), a, lambda out, value: out.reduce_lanes(value, out.add))


@intrinsic
def multiply_lanes(_: Any, a: Any) -> Any:
    return bind_emitter(a.number(a), a, lambda out, value: out.reduce_lanes(value, out.multiply))


def _define_operator(symbol: Callable[..., Any], emit: Callable[[SimdEmitter, Parts, Parts], Parts]) -> None:
    @type_callable(symbol)
    def infer(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, SimdVector) and a == b else None

    @lower_builtin(symbol, SimdVector, SimdVector)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        out = SimdEmitter(context, builder, signature.return_type)
        return out.join(emit(out, out.split(values[0]), out.split(values[1])))


_define_operator(operator.add, SimdEmitter.add)
_define_operator(operator.sub, SimdEmitter.subtract)
_define_operator(operator.mul, SimdEmitter.multiply)
_define_operator(operator.truediv, SimdEmitter.divide)
