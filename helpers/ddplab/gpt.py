"""The course's small GPT: a transformer that scores each possible next token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Embed(nn.Module):
    """A vector for each token, plus one for its position."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.token = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        for table in (self.token, self.position):
            nn.init.normal_(table.weight, std=0.1)  # the default of 1 would drown the blocks out

    def forward(self, tokens: Tensor) -> Tensor:
        return self.token(tokens) + self.position.weight[: tokens.shape[1]]


class Attention(nn.Module):
    """Each position gathers from itself and from earlier positions, in several separate heads."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"A width of {width} can't be split evenly into {heads} heads.")
        self.head_size = width // heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)  # batch, head, position
            for layer in (self.query, self.key, self.value)
        )
        gathered = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(gathered.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """Two layers that work on each position by itself."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    """Attention and then an MLP, each of which adds its result to its input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Takes int64 tokens [batch, position], and gives scores [batch, position, vocabulary]."""

    def __init__(
        self, vocabulary: int, context: int = 32, width: int = 64, heads: int = 4, depth: int = 2
    ) -> None:
        super().__init__()
        self.context = context
        self.embed = Embed(vocabulary, context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 0.6) -> Tensor:
        """The 1-D `tokens`, and `count` more. A lower temperature favours the likeliest ones."""
        for _ in range(count):
            scores = self(tokens[None, -self.context :].long())[0, -1]
            tokens = torch.cat([tokens, torch.multinomial((scores / temperature).softmax(0), 1)])
        return tokens


def next_token_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy over every position of every sequence."""
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten())
