"""Ten ordinary float32 programs, for `auto.py`: `auto_programs.py NAME [STEPS]`.

Each function builds one, and gives its step. A step returns a number that it computed, and its amount of work.
"""

import itertools
import random
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn


def training(model, optimizer, loss_of, clip=None):
    def step():
        loss, work = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        return loss.item(), work

    return step


def inference(model, make_input):
    model.eval()

    @torch.no_grad()
    def step():
        x = make_input()
        return model(x).square().mean().item(), x.numel()

    return step


def normed(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), activation()]


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(*normed(inputs, outputs), *normed(outputs, outputs))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(DoubleConv(*pair) for pair in itertools.pairwise((3, 16, 32, 64)))
        self.middle, self.head = DoubleConv(64, 128), nn.Conv2d(16, 2, 1)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (64, 32, 16))
        self.up = nn.ModuleList(DoubleConv(2 * width, width) for width in (64, 32, 16))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def unet_train():
    def loss_of(model):
        images = torch.randn(4, 3, 64, 64)
        return F.cross_entropy(model(images), (images.sum(1) > 0).long()), 1

    model = UNet()
    return training(model, torch.optim.Adam(model.parameters()), loss_of)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide, self.adds = 6 * inputs, stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *normed(inputs, wide, 1, activation=nn.ReLU6),
            *normed(wide, wide, 3, stride, wide, nn.ReLU6),
            *normed(wide, outputs, 1, activation=nn.Identity),
        )

    def forward(self, x):
        return x + self.layers(x) if self.adds else self.layers(x)


def mobilenet_infer():
    widths = (16, 24, 24, 32, 32, 32, 64, 64, 64, 160, 160)
    blocks = [InvertedResidual(a, b, 1 + (a != b)) for a, b in itertools.pairwise(widths)]
    head = [*normed(160, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    model = nn.Sequential(*normed(3, 16, 3, 2), *blocks, *head)
    return inference(model, lambda: torch.randn(4, 3, 192, 192))


class Block(nn.Module):
    def __init__(self, width, heads, dropout=0.0):
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.joint, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x, past=None, causal=False):
        q, k, v = self.joint(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x)), ((k, v) if causal or past else None)


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 192, 4, 4), nn.Parameter(torch.randn(64, 192) / 50)
        self.blocks = nn.ModuleList(Block(192, 3, 0.1) for _ in range(4))
        self.head = nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 10))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.places
        for block in self.blocks:
            x, _ = block(x)
        return self.head(x.mean(1))


def vit_train():
    def loss_of(model):
        images = torch.randn(12, 3, 32, 32)
        return F.cross_entropy(model(images), images[:, 0, 0, :10].argmax(1)), 1

    model = VisionTransformer()
    return training(model, torch.optim.AdamW(model.parameters(), 3e-4), loss_of)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(8000, 128), nn.Dropout(0.2), nn.Linear(256, 20)
        self.gru = nn.GRU(128, 128, 2, batch_first=True, bidirectional=True)

    def forward(self, words):
        return self.head(self.drop(self.gru(self.drop(self.embed(words)))[0]))


def gru_tagger_train():
    def loss_of(model):
        words = torch.randint(8000, (16, random.randint(20, 60)))
        return F.cross_entropy(model(words).flatten(0, 1), words.flatten() % 20), words.numel()

    model = Tagger()
    return training(model, torch.optim.Adam(model.parameters()), loss_of, clip=5.0)


def autoencoder_train():
    def loss_of(model):
        x = torch.rand(256, 16) @ basis
        return F.mse_loss(model(x), x), 1

    basis, pairs = torch.rand(16, 784) / 8, itertools.pairwise((784, 1024, 512, 64, 512, 1024))
    hidden = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(1024, 784), nn.Sigmoid())
    return training(model, torch.optim.Adam(model.parameters()), loss_of)


class GraphLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.others = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x, sources, targets, degrees):
        sums = torch.zeros_like(x).index_add_(0, targets, x[sources])
        return self.own(x) + self.others(sums / degrees)


def graph_train():
    def loss_of(layers):
        x = features
        for layer in layers[:-1]:
            x = F.dropout(layer(x, sources, targets, degrees).relu(), 0.5)
        return F.cross_entropy(layers[-1](x, sources, targets, degrees), features[:, :10].argmax(1)), 1

    features, (sources, targets) = torch.randn(5000, 64), torch.randint(5000, (2, 40_000))
    degrees = targets.bincount(minlength=5000).clamp(min=1)[:, None].float()
    layers = nn.ModuleList(GraphLayer(*pair) for pair in itertools.pairwise((64, 128, 128, 10)))
    return training(layers, torch.optim.Adam(layers.parameters()), loss_of)


def dcgan_train():
    def growing(a, b, *geometry):
        return nn.ConvTranspose2d(a, b, 4, *geometry, bias=False), nn.BatchNorm2d(b), nn.ReLU(True)

    def shrinking(a, b):
        return nn.Conv2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2, True)

    def judged(images, label):
        return F.binary_cross_entropy_with_logits(critic(images).flatten(), torch.full((16,), label))

    def step():
        real, fake = torch.rand(16, 3, 32, 32) * 2 - 1, generator(torch.randn(16, 100, 1, 1))
        losses = (lambda: judged(real, 1.0) + judged(fake.detach(), 0.0), lambda: judged(fake, 1.0))
        for optimizer, loss_of in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
        return loss.item(), 1

    layers = (*growing(100, 192), *growing(192, 96, 2, 1), *growing(96, 48, 2, 1))
    generator = nn.Sequential(*layers, nn.ConvTranspose2d(48, 3, 4, 2, 1), nn.Tanh())
    layers = (nn.Conv2d(3, 48, 4, 2, 1), nn.LeakyReLU(0.2, True), *shrinking(48, 96), *shrinking(96, 192))
    critic = nn.Sequential(*layers, nn.Conv2d(192, 1, 4))
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999)) for each in (critic, generator)]
    return step


def encoder_infer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    return inference(model, lambda: torch.randn(8, random.randint(40, 90), 256))


class Residual1d(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv1d(width, width, 5, padding=2) for _ in range(2))
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return x + self.second(F.relu(self.norm(self.first(x))))


def conv1d_infer():
    model = nn.Sequential(nn.Conv1d(8, 64, 5), *(Residual1d(64) for _ in range(5)))
    return inference(model, lambda: torch.randn(4, 8, random.randint(800, 1600)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(4000, 256), nn.Embedding(128, 256)
        self.blocks = nn.ModuleList(Block(256, 4) for _ in range(4))
        self.head = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 4000))

    def forward(self, tokens, cache):
        start = 0 if cache[0] is None else cache[0][0].shape[2]
        x = self.words(tokens) + self.places(torch.arange(start, start + tokens.shape[1]))
        for index, block in enumerate(self.blocks):
            x, cache[index] = block(x, cache[index], not start)
        return self.head(x[:, -1])


def decoder_generate():
    @torch.no_grad()
    def step():
        tokens, cache = torch.randint(4000, (1, random.randint(12, 24))), [None] * 4
        for _ in range(32):
            logits = model(tokens, cache)
            tokens = logits.argmax(-1, keepdim=True)
        return logits.max().item(), 1

    model = Decoder().eval()
    return step


PROGRAMS = {
    name: each for name, each in globals().items() if name.endswith(("_train", "_infer", "_generate"))
}

if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    step = PROGRAMS[sys.argv[1]]()
    for number in range(int(sys.argv[2])) if sys.argv[2:] else itertools.count():
        start = time.perf_counter()
        result, work = step()
        print(f"step {number} work {work} seconds {time.perf_counter() - start:.6f} result {result:.6f}")
