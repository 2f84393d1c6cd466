"""A contrastive loss over a batch of 512: torchrun --nproc_per_node=3 examples/contrastive.py

Each sample is compared with all the others, so no sum over microbatches gives this loss. The pipeline runs
every forward pass, calls the loss once, and runs every backward pass. Only the last stage keeps anything
meanwhile, so the memory does not grow with DEPTH.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe import Pipeline, ReversibleBlock, ReversibleSequence, init_distributed

BATCH, WIDTH, DEPTH, STEPS = 512, 32, 6, 40


def branch() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))


def encoder(depth: int) -> nn.Module:
    blocks = ReversibleSequence([ReversibleBlock(branch(), branch()) for _ in range(depth)])
    return nn.Sequential(nn.Linear(16, WIDTH), blocks, nn.Linear(2 * WIDTH, 8))


def views(seed: int) -> tuple[Tensor, Tensor]:
    """Return all first views of some things, then all second views, and the number of each one's thing.

    Half of a view's features describe the thing, and the other half are louder noise.
    """
    generator = torch.Generator().manual_seed(seed)
    things, numbers = torch.randn(BATCH // 2, 8, generator=generator), torch.arange(BATCH // 2).repeat(2)
    return torch.cat([things[numbers], 2 * torch.randn(BATCH, 8, generator=generator)], dim=1), numbers


def similarities(embeddings: Tensor) -> Tensor:
    first, second = F.normalize(embeddings, dim=1).chunk(2)
    return first @ second.T / 0.1


def info_nce(embeddings: Tensor, numbers: Tensor) -> Tensor:
    """Each first view has to pick its partner among all the second views."""
    return F.cross_entropy(similarities(embeddings), numbers.chunk(2)[0])


def main() -> None:
    init_distributed()
    torch.manual_seed(0)
    # Without loss_over, the first step finds out by itself that this loss needs the whole batch.
    pipe = Pipeline(encoder(DEPTH), loss_fn=info_nce, num_microbatches=8, loss_over="batch")
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2)
    for step in range(STEPS):
        loss = pipe.step(*views(step))
        optimizer.step()
        optimizer.zero_grad()

    inputs, numbers = views(seed=1234)
    embeddings = pipe.predict(inputs)
    if pipe.is_last:
        found = similarities(embeddings).argmax(1).cpu() == numbers.chunk(2)[0]
        print(f"loss {loss:.3f}, partners found {found.float().mean():.3f}")


if __name__ == "__main__":
    main()
