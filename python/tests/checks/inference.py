"""The fused all-reduce, windows and the parallel layers."""

import allring
import torch
from allring.torch import RowParallelLinear, all_reduce_rms_norm, register_window
from torch.nn.functional import rms_norm

from .common import DEVICE, RANK, RANKS, check, cuda_check, raises, same, synchronise

HIDDEN = 1000


def drawn(seed, rows, dtype=torch.bfloat16):
    """Small integers, whose sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, (rows, HIDDEN), generator=generator).to(DEVICE, dtype)


def assert_normed(out, residual, rows, weight):
    same(residual, sum(drawn(rank, rows) for rank in RANKS) + drawn(99, rows))
    torch.testing.assert_close(
        out, rms_norm(residual.float(), (HIDDEN,), weight.float(), 1e-6).to(out)
    )


def layer_end(x, residual, weight):
    return all_reduce_rms_norm(x * 1, residual, weight) * 1


@check
def fused_call_eager_and_compiled():
    weight = drawn(50, 1)[0]
    # Inductor would need a minute and a compiler for the CPU.
    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    for function in layer_end, torch.compile(layer_end, backend=backend, fullgraph=True):
        residual = drawn(99, 9)
        assert_normed(function(drawn(RANK, 9), residual, weight), residual, 9, weight)


@check
def fused_call_narrows_and_quantises():
    residual, weight, out = drawn(99, 9), drawn(50, 1)[0], drawn(1, 9)
    quantized = torch.empty_like(out, dtype=torch.float8_e4m3fn)
    scales = torch.empty(9, 1, device=DEVICE)
    all_reduce_rms_norm(
        drawn(RANK, 9, torch.float32), residual, weight, out, quantized=quantized, row_scales=scales
    )
    assert_normed(out, residual, 9, weight)
    out, scales = out.float().cpu(), scales.cpu()
    same(scales, out.abs().amax(1, keepdim=True) / 448)
    same(quantized.cpu().float(), (out * (1 / scales)).to(quantized.dtype).float())


@check
def fused_call_and_layers_refuse_bad_arguments():
    x, residual, weight = drawn(0, 4), drawn(1, 4), drawn(2, 1)[0]
    with raises("weight must be one row of data"):
        all_reduce_rms_norm(x, residual, weight[:500])
    with raises("residual must be a contiguous tensor"):
        all_reduce_rms_norm(x, drawn(1, 8)[::2], weight)
    with raises("exactly one of scale and row_scales"):
        all_reduce_rms_norm(x, residual, weight, quantized=x)
    with raises("cannot share 7 pieces"):
        RowParallelLinear(x, pieces=7)
    loss = (torch.ones_like(x, requires_grad=True) * residual).sum()
    all_reduce_rms_norm(x, residual, weight)
    with raises("modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        all_reduce_rms_norm(drawn(0, 4), drawn(1, 4), weight)


@check
def row_parallel_layer_matches_a_whole_product():
    weight, x = drawn(3, 6).repeat(1, len(RANKS)), drawn(4, 5).repeat(1, len(RANKS))
    layer = RowParallelLinear(weight, pieces=4 * len(RANKS))
    for autocasts in False, True:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocasts):
            same(layer(x[:, :HIDDEN]), (x.double() @ weight.double().T).bfloat16())


@cuda_check
def fused_call_on_a_window_in_a_graph():
    x = allring.empty((300, HIDDEN), torch.bfloat16, cuda_device=DEVICE.index)
    residual, weight, graph = drawn(99, 300), drawn(50, 1)[0], torch.cuda.CUDAGraph()
    with register_window(x):
        with torch.cuda.graph(graph):
            all_reduce_rms_norm(x, residual, weight)
        for _ in range(3):
            x.copy_(drawn(RANK, 300)), residual.copy_(drawn(99, 300))
            graph.replay()
            synchronise()
            assert_normed(x, residual, 300, weight)
