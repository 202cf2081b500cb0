# mypy: disable-error-code="no-untyped-def"
"""The Triton programs. Triton reads annotations as specialisations, so only constants carry one.

They call only Triton's built-ins, and not its library (`tl.sum`, `tl.zeros`), so that one process can both compile and
interpret them.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "length", "head_count", "steps"])
def edit_program(
    x,
    tokens,  # [2, count]: batch rows, then columns. If SCALED, [count]: the gain of every token, in rows of `length`
    heads,  # [head_count]: the heads that are not gated. If SCALED, every head, with -1 for a gated one
    matrices,  # [head_count, WIDTH, WIDTH]: each Mᵀ, padded with zeros
    count,
    length,
    head_count,
    steps,
    batch_stride,
    token_stride,
    head_stride,
    channel_stride,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALED: tl.constexpr,
):
    """`x += Mx` for one head and `steps` blocks of `ROWS` highlighted tokens.

    A program owns whole rows and reads each before it writes it, which is what makes editing in place safe.
    """
    # Neighbouring programs take the same tokens' heads, which are neighbours in memory in most layouts.
    slot = tl.program_id(0) % head_count
    first = (tl.program_id(0) // head_count).to(tl.int64) * steps * ROWS
    number = tl.load(heads + slot)
    head = x + number * head_stride
    channel = tl.arange(0, WIDTH)[None, :]
    depth = tl.arange(0, DEPTH)
    panel = matrices + slot.to(tl.int64) * WIDTH * WIDTH + depth[:, None] * WIDTH + channel
    if DEPTH == WIDTH:
        matrix = tl.load(panel)

    for step in range(steps):
        token = first + step * ROWS + tl.arange(0, ROWS)
        real = token < count
        if SCALED:
            gain = tl.load(tokens + token, real, other=0.0) * tl.minimum(number + 1, 1).to(tl.float32)
            real = gain != 0
            offset = token // length * batch_stride + token % length * token_stride
        else:
            offset = tl.load(tokens + token, real) * batch_stride + tl.load(tokens + count + token, real) * token_stride
        row = head + offset[:, None]
        tile = row + channel.to(tl.int64) * channel_stride
        inside = real[:, None] & (channel < SIZE)
        # "ieee": by default Triton rounds float32 operands to TF32.
        if DEPTH == WIDTH:
            before = tl.load(tile, inside, other=0.0)
            change = tl.dot(before, matrix, input_precision="ieee")
        else:
            change = tl.full((ROWS, WIDTH), 0.0, tl.float32)
            for start in range(0, SIZE, DEPTH):
                inner = start + depth[None, :]
                part = tl.load(row + inner.to(tl.int64) * channel_stride, real[:, None] & (inner < SIZE), other=0.0)
                change = tl.dot(part, tl.load(panel + start * WIDTH), change, input_precision="ieee")
            before = tl.load(tile, inside, other=0.0)
            tl.debug_barrier()  # No warp may write a row that another still reads.
        if SCALED:
            change *= gain[:, None]
        tl.store(tile, (before.to(tl.float32) + change).to(x.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def add_program(
    hidden,
    steered,  # [count, SIZE], contiguous
    step,  # [SIZE]: α·v/‖v‖ in float32
    gains,  # [count], read only if SCALED
    count,
    token_stride,
    channel_stride,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SCALED: tl.constexpr,
):
    """`h + ‖h‖·step` for `ROWS` tokens. The squares are float32: in float16 they overflow from 256."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    inside = (token < count) & (channel < SIZE)
    place = hidden + token * token_stride + channel.to(tl.int64) * channel_stride
    before = tl.load(place, inside, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.reduce(before * before, 1, tl.standard._sum_combine))[:, None]
    if SCALED:
        norm *= tl.load(gains + token, token < count, other=0.0)
    after = before + norm * tl.load(step + channel, channel < SIZE)
    tl.store(steered + token * SIZE + channel, after.to(steered.dtype.element_ty), inside)
