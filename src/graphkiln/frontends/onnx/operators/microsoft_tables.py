"""ONNX Runtime's layers whose weights alone are quantised. They compute in floats."""

from graphkiln import ops
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.common.contract import Matrix, Vectors
from graphkiln.frontends.onnx.operators.microsoft import embed_layer_norm
from graphkiln.frontends.onnx.operators.microsoft_quantization import converts_quantized
from graphkiln.frontends.onnx.operators.recurrent import RecurrentAttributes, lstm
from graphkiln.ir.dtypes import UINT8
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.ops.quantization.linear_quantization import Granularity, dequantize, unpack_fields
from graphkiln.ops.quantization.small_types import SmallTypeTensor, decode


@converts_quantized("QEmbedLayerNormalization")
def embeddings(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Matrix,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gamma_zero: Tensor,
    beta_zero: Tensor,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    return embed_layer_norm(
        ids,
        segment_ids,
        words=dequantize(words, word_scale, word_zero),
        positions=dequantize(positions, position_scale, position_zero),
        segments=segments and segment_scale and dequantize(segments, segment_scale, segment_zero),
        gamma=dequantize(gamma, gamma_scale, gamma_zero),
        beta=dequantize(beta, beta_scale, beta_zero),
        mask=mask,
        epsilon=epsilon,
    )[:2]


@converts_quantized("GatherBlockQuantized")
def gather_blocks(
    data: Vectors | SmallTypeTensor,
    indices: Tensor,
    scales: Vectors,
    zeros: Tensor | SmallTypeTensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    """uint8 holds several codes to a byte, and its zero point is the middle one unless given."""
    codes, offsets = decode(data), None if zeros is None else decode(zeros)
    if scales.rank != codes.rank or (offsets and offsets.rank not in (0, codes.rank)):
        raise InputError(f"scales and zero points must have the rank of the data, {codes.rank}")
    if data.dtype == UINT8:
        if bits not in (2, 4, 8):
            raise UnsupportedError(f"only 2, 4 or 8 bits are supported, not {bits}")
        codes, middle = unpack_fields(codes, bits), constant(1 << (bits - 1))
        offsets = (
            ops.narrow(unpack_fields(offsets, bits), scales.rank - 1, 0, scales.shape[-1])
            if offsets
            else middle
        )
    spread = Granularity(quantize_axis, block_size).spread
    table = dequantize(codes, spread(scales, codes), offsets and spread(offsets, codes))
    return ops.gather(table, indices, gather_axis)


@converts_quantized("DynamicQuantizeLSTM")
def quantized_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    settings: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    """ONNX Runtime also rounds the input and each state to 8 bits, which only adds noise."""

    def real(codes: Tensor, *coding: Tensor) -> Tensor:
        scale, zero = (each.reshape([*each.shape, 1, 1][:3]) for each in coding)
        return dequantize(ops.transpose(codes, [0, 2, 1]), scale, zero)

    return lstm(
        x,
        real(w, w_scale, w_zero),
        real(r, r_scale, r_zero),
        b=b,
        lengths=lengths,
        initial_h=initial_h,
        initial_c=initial_c,
        p=p,
        settings=settings,
        input_forget=input_forget,
    )
