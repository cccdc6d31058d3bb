"""Linear layers for inference, whose results have the same bits at any tensor-parallel size.

A product is cut into the same pieces however many ranks there are, and each piece is a matrix
product of its own. So the pieces have the same bits everywhere, and only their owners change.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import InvalidArgumentError
from ._operators import name_of


def own_pieces(weight: Tensor, axis: int, pieces: int, group: dist.ProcessGroup | None) -> Tensor:
    """This rank's pieces of the weight, stacked. They are one subtree of the fixed order."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    each = pieces // size
    if each * size != pieces or each < 1 or each.bit_count() != 1:
        raise InvalidArgumentError(
            f"{size} ranks cannot share {pieces} pieces: each must get a power of two"
        )
    if weight.dim() != 2 or weight.shape[axis] % pieces:
        raise InvalidArgumentError(
            f"a weight of {tuple(weight.shape)} does not make {pieces} pieces along axis {axis}"
        )
    return torch.stack(weight.detach().tensor_split(pieces, axis)[rank * each : (rank + 1) * each])


class ColumnParallelLinear(nn.Module):
    """Takes the whole input, and gives this rank's part of the output features.

    `weight` is the whole layer's, as in `nn.Linear`.
    """

    weight: Tensor

    def __init__(
        self, weight: Tensor, group: dist.ProcessGroup | None = None, *, pieces: int = 8
    ) -> None:
        super().__init__()
        self.register_buffer("weight", own_pieces(weight, 0, pieces, group))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x @ piece.T for piece in self.weight], -1)


class RowParallelLinear(nn.Module):
    """Takes this rank's part of the input features, and gives the whole output on every rank.

    `weight` is the whole layer's, as in `nn.Linear`. The pieces are added in float32.
    """

    weight: Tensor

    def __init__(
        self, weight: Tensor, group: dist.ProcessGroup | None = None, *, pieces: int = 8
    ) -> None:
        super().__init__()
        self.register_buffer("weight", own_pieces(weight, 1, pieces, group))
        self._group = name_of(group)

    def partial(self, x: Tensor) -> Tensor:
        """This rank's share of the sum, in float32, for `all_reduce_rms_norm`."""
        parts = x.reshape(-1, x.shape[-1]).tensor_split(len(self.weight), -1)
        sums = [in_float32(part, piece) for part, piece in zip(parts, self.weight, strict=True)]
        while len(sums) > 1:
            sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
        return sums[0].view(*x.shape[:-1], self.weight.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        partial = self.partial(x.detach())
        out = torch.empty_like(partial, dtype=x.dtype)
        torch.ops.allring.all_reduce_into(partial, out, self._group)
        return out


def in_float32(x: Tensor, weight: Tensor) -> Tensor:
    # A library may choose its kernel by strides and alignment, which must not follow the ranks.
    x = x.clone(memory_format=torch.contiguous_format)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == weight.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T
