"""Train ConvMixer-256/8 (Trockman and Kolter, "Patches Are All You Need?") on made-up 32x32 images."""

import time

import torch
from torch import Tensor, nn

WIDTH, DEPTH, KERNEL, PATCH = 256, 8, 9, 2
BATCH, STEPS = 8, 6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, KERNEL, padding=KERNEL // 2, groups=WIDTH)
        self.after_depthwise = nn.Sequential(nn.GELU(), nn.BatchNorm2d(WIDTH))
        self.pointwise = nn.Conv2d(WIDTH, WIDTH, 1)
        self.after_pointwise = nn.Sequential(nn.GELU(), nn.BatchNorm2d(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.after_depthwise(self.depthwise(x))
        mixed: Tensor = self.after_pointwise(self.pointwise(x))
        return mixed


class ConvMixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2d(3, WIDTH, PATCH, PATCH), nn.GELU(), nn.BatchNorm2d(WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.patches(images)).mean((2, 3)))
        return logits


def main() -> None:
    torch.manual_seed(0)
    model = ConvMixer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(STEPS):
        images, labels = torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.6f} seconds {time.perf_counter() - start:.3f}")


if __name__ == "__main__":
    main()
