"""The layers of six reported slow models, at their reported sizes, as an ordinary script.

Each has one block of each shape, so that compiling and racing it fits in the time of the whole check.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import nn


class ConvNextBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.dwconv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class AudioBlock(nn.Module):
    def __init__(self, channels_in, kernel, stride):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(channels_in, 512, kernel, stride), nn.LayerNorm(512)

    def forward(self, x):
        return nn.functional.gelu(self.norm(self.conv(x).mT).mT)


class DecoderBlock(nn.Module):
    """Decodes one token against a full cache, which keeps a GPU waiting for launches."""

    def __init__(self, width):
        super().__init__()
        norm = getattr(nn, "RMSNorm", nn.LayerNorm)
        self.first, self.second = norm(width), norm(width)
        self.query, self.output = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)
        self.register_buffer("cache", torch.randn(2, 1, width // 64, 512, 64))

    def forward(self, x):
        query = self.query(self.first(x)).unflatten(2, (-1, 64)).transpose(1, 2)
        keys, values = self.cache.expand(-1, x.shape[0], -1, -1, -1)
        attended = nn.functional.scaled_dot_product_attention(query, keys, values)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


def convnext(small):
    layers = [nn.Conv2d(3, 96, 4, 4), ConvNextBlock(96)]
    for width in (192, 384, 768):
        layers += [nn.Conv2d(width // 2, width, 2, 2), ConvNextBlock(width)]
    return nn.Sequential(*layers), (2, 3, 64, 64) if small else (64, 3, 224, 224), torch.float16


def audio(small):
    model = nn.Sequential(AudioBlock(1, 10, 5), *(AudioBlock(512, 3, 2) for _ in range(2)))
    return model, (1, 1, 1000) if small else (8, 1, 320000), torch.float16


def resnet(small):
    layers = [nn.Conv2d(3, 64, 7, 2, 3), nn.MaxPool2d(3, 2, 1)]
    for width, following in ((64, 128), (128, 256), (256, 512)):
        layers += [
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, following, 1, 2),
        ]
    return nn.Sequential(*layers), (2, 3, 64, 64) if small else (64, 3, 224, 224), torch.float32


def bert(small):
    layers = (
        nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
        for _ in range(1 if small else 12)
    )
    return nn.Sequential(*layers).requires_grad_(False), (1, 128, 768), torch.float32


def decoder(small):
    width = 64 if small else 1024
    layers = (DecoderBlock(width) for _ in range(1 if small else 8))
    return nn.Sequential(*layers).requires_grad_(False), (1, 1, width), torch.float16


def vae(small):
    width, layers = 32 if small else 256, []
    for channels in (4, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(32, width), nn.SiLU()]
        layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
    model = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))
    return model, (1, 4, 4, 4) if small else (1, 4, 128, 128), torch.float16


MODELS = {each.__name__: each for each in (convnext, decoder, audio, vae, resnet, bert)}
ARMS = ("stock", "cudnn.benchmark", "torch.compile", "region-compile", "region-graph")


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def report(**fields):
    print(json.dumps(fields), flush=True)


def take_turn(folder, done, awaited):
    """Lets the check time this process alone, though it compiles beside others."""
    if folder:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        (folder / done).touch()
        while folder.exists() and not (folder / awaited).exists():
            time.sleep(0.05)


def measure(args):
    torch.manual_seed(0)
    if args.arm == "cudnn.benchmark":
        torch.backends.cudnn.benchmark = True
    layers, shape, dtype = MODELS[args.model](args.small)
    model, inputs = Model(layers).to(args.device, dtype), torch.randn(shape).to(args.device, dtype)
    trains = any(parameter.requires_grad for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3) if trains else None
    call = torch.compile(model) if args.arm == "torch.compile" else model

    seconds, values = [], []

    def step(inputs):
        start = time.perf_counter()
        loss = call(inputs).flatten(1)[:, ::97].float().abs().mean()
        if optimizer:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        values.append(loss.item())  # Which waits for the whole step.
        return time.perf_counter() - start

    while len(seconds) < 6 or (sum(seconds[2:]) < 1 and len(seconds) < 100):
        if len(seconds) == 2:
            take_turn(args.turns, "ready", "go")
        seconds.append(step(inputs))
    report(first_seconds=seconds[0], seconds=seconds, values=values[:6])
    take_turn(args.turns, "timed", "resize")
    if args.new_size:
        report(new_size_seconds=step(torch.cat([inputs, inputs[:1]])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--arm", choices=ARMS, default="stock")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--new-size", action="store_true", help="end with one step on a larger batch")
    parser.add_argument("--turns", type=Path, help="the folder in which the check says when to go on")
    args = parser.parse_args()
    if not args.arm.startswith("region-"):
        return measure(args)
    from uncliff.pytorch.regions import modules, strategy

    if not modules.is_supported():
        return report(failure=f"declined: regions need PyTorch {modules.OLDEST_PYTORCH}")
    try:
        with modules.running(Model, strategy.STRATEGIES[args.arm.removeprefix("region-")]) as runner:
            measure(args)
    except Exception as error:
        cause = error
        while inner := getattr(cause, "inner_exception", None):
            cause = inner
        if not isinstance(cause, strategy.Declined):
            raise
        return report(failure=f"declined: {cause}")
    if not runner.served:
        raise SystemExit("The region served no call.")
    return None


if __name__ == "__main__":
    main()
