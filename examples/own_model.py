"""Train a model of your own: torchrun --nproc_per_node=2 examples/own_model.py"""

import torch
import torch.nn.functional as F
from torch import nn

from revpipe import Pipeline, ReversibleBlock, ReversibleSequence, init_distributed, save_checkpoint

WIDTH = 32


class Branch(nn.Module):
    """Any module that keeps its input's shape. It needs no skip connection: the block adds that."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.dropout = nn.Dropout(0.05)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.net(x))


def rings(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in the plane, labelled by which of three rings they lie in."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, points.norm(dim=1).mul(1.2).long().clamp(max=2)


device = init_distributed()  # NCCL on GPUs, gloo on CPUs
torch.manual_seed(0)
with torch.device("meta"):  # no memory yet: each rank will allocate only its own layers
    blocks = ReversibleSequence([ReversibleBlock(Branch(), Branch()) for _ in range(8)])
    model = nn.Sequential(nn.Linear(2, WIDTH), blocks, nn.Linear(2 * WIDTH, 3))  # two streams come out

pipe = Pipeline(model, loss_fn=F.cross_entropy, num_microbatches=2, device=device)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=2e-3)
for step in range(100):
    loss = pipe.step(*rings(256, seed=step))
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()

save_checkpoint("runs/rings", pipe, optimizer)
points, labels = rings(1000, seed=1234)
logits = pipe.predict(points)
if pipe.is_last:
    print(f"loss {loss:.3f}, accuracy {(logits.argmax(1).cpu() == labels).float().mean():.3f}")
