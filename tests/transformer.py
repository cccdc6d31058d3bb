"""A small transformer, and training it beside a one-process run of the same model."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORDS, WIDTH, HEADS, LENGTH, STEPS = 96, 48, 6, 16, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = nn.functional.layer_norm(x, (WIDTH,))
        parts = (part(normed) for part in (self.query, self.key, self.value))
        heads = [part.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(nn.functional.layer_norm(x, (WIDTH,)))))


def with_ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)


def with_fsdp(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (*model[1:-1], model):
        fully_shard(part, mesh=mesh)
    return model


def with_tensor_parallel(model, device):
    """Splits each block's heads and hidden units. Every rank must then see the whole batch."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model[1:-1]:
        parallelize_module(block, mesh, plan)
    return model


def train(model, batches):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False), []
    for batch in batches:
        optimiser.zero_grad()
        guesses = model(batch[:, :-1]).flatten(0, 1)
        loss = nn.functional.cross_entropy(guesses, batch[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def check_training(parallelise, device, split_batches=True):
    """Returns the largest difference between the two runs' losses."""
    torch.manual_seed(0)
    rank, size = dist.get_rank(), dist.get_world_size()
    alone = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS))
    shared = parallelise(copy.deepcopy(alone.to(device)), device)
    starts = torch.randint(WORDS, (STEPS, 4 * size, 1))
    batches = ((starts + torch.arange(LENGTH)) % WORDS).to(device)
    losses = train(shared, batches[:, rank::size] if split_batches else batches)
    dist.all_reduce(losses)
    expected = train(alone, batches)
    torch.testing.assert_close(losses / size, expected, rtol=1e-4, atol=0)
    assert expected[-1] < 0.8 * expected[0], "the model must learn for the match to mean anything"
    return (losses / size - expected).abs().max().item()
