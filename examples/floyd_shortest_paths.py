"""Trains a small model with Floyd attention to predict all-pairs distances in random weighted graphs."""

import argparse

import torch
from rich.progress import Progress
from torch import nn

import attnkit

WIDTH, HEADS, LAYERS = 32, 1, 3
NO_EDGE = 3.0


def random_graphs(count: int, nodes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Edge lengths and distances. A random tree keeps each graph connected, and more edges add shortcuts."""
    parents = (torch.rand(count, nodes) * torch.arange(nodes)).long()
    edges = nn.functional.one_hot(parents, nodes).bool() | (torch.rand(count, nodes, nodes) < 1.5 / nodes)
    lengths = torch.where(edges, 0.1 + 0.9 * torch.rand(count, nodes, nodes), torch.inf)
    distances = lengths = torch.minimum(lengths, lengths.mT).masked_fill(torch.eye(nodes).bool(), 0)
    for pivot in range(nodes):
        distances = torch.minimum(distances, distances[:, :, pivot, None] + distances[:, None, pivot])
    return lengths, distances


class Block(nn.Module):
    """Each pair (n, m) looks at every way through a third node, as a step of Floyd and Warshall's does."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 5 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        operands = self.project(pairs).unflatten(-1, (5, HEADS, -1)).permute(3, 0, 4, 1, 2, 5)
        mixed: torch.Tensor = self.mix(attnkit.floyd_attention(*operands).permute(0, 2, 3, 1, 4).flatten(3))
        pairs = pairs + mixed
        change: torch.Tensor = self.feed_forward(pairs)
        return pairs + change


def predict(model: nn.Module, lengths: torch.Tensor) -> torch.Tensor:
    features = torch.stack([lengths.clamp(max=NO_EDGE), lengths.isfinite(), lengths == 0], -1)
    distances: torch.Tensor = model(features)[..., 0]
    return distances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--nodes", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.steps < 10 or arguments.nodes < 3:
        parser.error("it needs at least 10 steps and 3 nodes")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, WIDTH), *(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, 1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=arguments.steps)
    with Progress() as progress:
        task = progress.add_task("", total=arguments.steps)
        for _ in range(arguments.steps):
            lengths, distances = random_graphs(16, arguments.nodes)
            loss = (predict(model, lengths) - distances).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            progress.update(task, advance=1, description=f"error {loss.item():.3f}")

    lengths, distances = random_graphs(256, arguments.nodes)
    trivial = torch.where(lengths.isfinite(), lengths, distances[lengths.isinf()].median().nan_to_num())
    print("mean absolute error on 256 unseen graphs")
    with torch.no_grad():
        print(f"  the model: {(predict(model, lengths) - distances).abs().mean():.4f}")
    print(f"  an edge's own length, or else the median distance: {(trivial - distances).abs().mean():.4f}")


if __name__ == "__main__":
    main()
