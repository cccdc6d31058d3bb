"""The sum of sparse tensors, as DDP needs for sparse gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._errors import MismatchError

# Fills a tensor for each rank with that rank's, and returns when that is done.
AllGather = Callable[[Sequence[Tensor], Tensor], object]


def sum_sparse(tensor: Tensor, size: int, all_gather: AllGather) -> None:
    """Every rank gathers the entries of all, and adds them up in rank order."""

    def from_all(own: Tensor, rows: Sequence[int]) -> Tensor:
        parts = [own.new_empty((count, *own.shape[1:])) for count in rows]
        all_gather(parts, own)
        return torch.cat(parts)

    own = tensor.detach().coalesce()
    header = [len(own.values()), own.sparse_dim(), *own.shape]
    headers = from_all(torch.tensor([header], device=own.device), size * [1]).tolist()
    for rank, (_, *form) in enumerate(headers):
        if form != header[1:]:
            raise MismatchError(
                f"rank {rank} has a sparse tensor of shape {form[1:]} with {form[0]} sparse "
                f"dimensions, and this rank one of shape {header[2:]} with {header[1]}"
            )
    entries = [count for count, *_ in headers]
    indices, values = from_all(own.indices().t(), entries).t(), from_all(own.values(), entries)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
