"""Lane-wise functions for kernels whose lanes are independent problems."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ngvmc_cli.backends.cpu.kernels.simd import Parts, SimdEmitter, SimdVector, bind_emitter, get_vector_type


def _emit_squared_moduli(emitter: SimdEmitter, parts: Parts) -> Any:
    total = emitter.multiply(parts[:1], parts[:1])
    return (emitter.multiply(parts[1:], parts[1:], total) if len(parts) == 2 else total)[0]


def _emit_maximum(builder: ir.IRBuilder, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@intrinsic
def compute_squared_moduli(_: Any, value: Any) -> Any:
    """|value|^2 in each lane, as real lanes."""

    def emit(emitter: SimdEmitter, lanes: Any) -> Any:
        return emitter.join([_emit_squared_moduli(emitter, emitter.split(lanes))])

    return bind_emitter(SimdVector(value.real, 1)(value), value, emit)


@intrinsic
def compute_maxima(_: Any, first: Any, second: Any) -> Any:
    """The larger of two real values in each lane."""

    def emit(emitter: SimdEmitter, *values: Any) -> Any:
        return emitter.join([_emit_maximum(emitter.builder, *(emitter.split(lanes)[0] for lanes in values))])

    return bind_emitter(first(first, second), first, emit)


@intrinsic
def split_exponent(_: Any, value: Any) -> Any:
    """(value / 2^e, e) in each lane, where the integer e brings the larger of the two parts into [1, 2)."""
    bit_count = value.real.bitwidth
    mantissa_bits, bias = (23, 127) if bit_count == 32 else (52, 1023)
    result_type = types.Tuple([value, SimdVector(value.real, 1)])

    def emit(emitter: SimdEmitter, lanes: Any) -> Any:
        builder, parts = emitter.builder, emitter.split(lanes)
        integers = ir.VectorType(ir.IntType(bit_count), value.width)

        def fill(constant: int) -> Any:
            return ir.Constant(integers, [constant] * value.width)

        fields = [
            builder.lshr(builder.shl(builder.bitcast(part, integers), fill(1)), fill(mantissa_bits + 1))
            for part in parts
        ]
        biased = builder.select(builder.icmp_signed(">", fields[0], fields[-1]), fields[0], fields[-1])
        reciprocal = builder.bitcast(
            builder.shl(builder.sub(fill(2 * bias), biased), fill(mantissa_bits)), value.register
        )
        exponent = builder.trunc(builder.sub(biased, fill(bias)), ir.VectorType(ir.IntType(32), value.width))
        results = (
            emitter.join(emitter.scale(reciprocal, parts)),
            emitter.join([builder.sitofp(exponent, value.register)]),
        )
        return emitter.context.make_tuple(builder, result_type, results)

    return bind_emitter(result_type(value), value, emit)


@intrinsic
def add_scaled_element(_: Any, target: Any, target_index: Any, factor: Any, packed: Any, index: Any) -> Any:
    """target.flat[target_index] += factor * (element `index` of `packed`), as one operation on (real, imaginary).

    `target` is an ordinary complex array with the precision of `packed`.
    """
    lanes = get_vector_type(packed)

    def emit(emitter: SimdEmitter, target_data: Any, offset: Any, number: Any, packed_data: Any, position: Any) -> None:
        builder, pair_type = emitter.builder, ir.VectorType(lanes.register.element, 2)

        def make_pair(first: Any, second: Any) -> Any:
            pair = builder.insert_element(ir.Constant(pair_type, None), first, ir.IntType(32)(0))
            return builder.insert_element(pair, second, ir.IntType(32)(1))

        real, imaginary = SimdEmitter(emitter.context, builder, SimdVector(lanes.real, 2)).from_number(factor, number)
        factors = make_pair(real, imaginary), make_pair(builder.fneg(imaginary), real)
        pointer = builder.bitcast(
            builder.gep(emitter.get_data_pointer(target, target_data), [offset]), pair_type.as_pointer()
        )
        total = [builder.load(pointer, align=4)]
        for cell, pair in zip(emitter.get_element_pointers(packed, packed_data, position), factors, strict=False):
            part = builder.load(cell)
            total = emitter.multiply([make_pair(part, part)], [pair], total)
        builder.store(total[0], pointer, align=4)

    return bind_emitter(types.void(target, types.intp, factor, packed, types.intp), lanes, emit)


@intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of array.flat[index], for a contiguous array. The index may be out of range."""

    def emit(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 2, 1))])  # for reading, into L2, as data

    return types.void(array, types.intp), emit
