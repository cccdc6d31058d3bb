"""A small Llama-style model whose logits have the same bits on 1, 2, 4 and 8 ranks.

allring run -n 4 -- python3 same_logits.py [cuda]
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from allring.torch import ColumnParallelLinear, RowParallelLinear, all_reduce_rms_norm
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

VOCABULARY, HIDDEN, INNER, HEAD, LAYERS, TOKENS = 1024, 512, 1536, 64, 2, 24


def random_weight(outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs).div(inputs**0.5).bfloat16()


def rotate(x: Tensor) -> Tensor:
    """The rotary position embedding of one head."""
    steps = 10000.0 ** -torch.arange(0, 1, 2 / HEAD, device=x.device)
    angles = torch.arange(len(x), device=x.device)[:, None] * steps
    low, high = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    q, k, v = (part[None, None] for part in (rotate(query), rotate(key), value.contiguous()))
    return scaled_dot_product_attention(q, k, v, is_causal=True)[0, 0]


class Layer(nn.Module):
    """Takes the normalised input and the residual, and leaves both ready for the next layer."""

    norms: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.ModuleList(ColumnParallelLinear(random_weight(HIDDEN, HIDDEN)) for _ in "qkv")
        self.out = RowParallelLinear(random_weight(HIDDEN, HIDDEN))
        self.gate = ColumnParallelLinear(random_weight(INNER, HIDDEN))
        self.up = ColumnParallelLinear(random_weight(INNER, HIDDEN))
        self.down = RowParallelLinear(random_weight(HIDDEN, INNER))
        self.register_buffer("norms", (1 + torch.randn(2, HIDDEN) / 10).bfloat16())

    def forward(self, x: Tensor, residual: Tensor) -> None:
        # Heads go one at a time, so that no kernel is chosen by how many a rank has.
        heads = zip(*(projection(x).split(HEAD, -1) for projection in self.qkv), strict=True)
        attended = torch.cat([attend(*head) for head in heads], -1)
        all_reduce_rms_norm(self.out.partial(attended), residual, self.norms[0], x)
        inner = silu(self.gate(x)) * self.up(x)
        all_reduce_rms_norm(self.down.partial(inner), residual, self.norms[1], x)


@torch.no_grad()
def logits(device: torch.device) -> Tensor:
    torch.manual_seed(0)
    residual = torch.randn(VOCABULARY, HIDDEN)[torch.randint(VOCABULARY, (TOKENS,))]
    residual = residual.to(device, torch.bfloat16)
    x = rms_norm(residual, (HIDDEN,), eps=1e-6)
    for _ in range(LAYERS):
        Layer().to(device)(x, residual)
    own = ColumnParallelLinear(random_weight(VOCABULARY, HIDDEN)).to(device)(x)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts, -1)


def main() -> None:
    # A product on the CPU may depend on its number of threads, which launchers set by the ranks.
    torch.set_num_threads(1)
    dist.init_process_group("allring")
    device = torch.device("cpu")
    if sys.argv[1:] == ["cuda"]:
        device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    result = logits(device).cpu()
    if dist.get_rank() == 0:
        digest = hashlib.sha256(bytes(result.view(torch.uint8).flatten().tolist())).hexdigest()
        print(f"the logits have deviation {result.float().std():.3f} and SHA-256 {digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
