"""The CCS add as a Triton kernel: a port for `steering verify --kernels`."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(rows, step, stride, size, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)
    row = rows + tl.program_id(0).to(tl.int64) * stride + channel
    h = tl.load(row, channel < size, other=0.0).to(tl.float32)
    tl.store(row, h + tl.sqrt(tl.sum(h * h)) * tl.load(step + channel, channel < size), channel < size)


def add_kernel(hidden, vector, *, alpha):
    rows, size = hidden.flatten(0, 1), len(vector)
    step = alpha * torch.nn.functional.normalize(vector.float(), dim=0)
    add[(len(rows),)](rows, step, rows.stride(0), size, triton.next_power_of_2(size))
    return rows.view(hidden.shape)
