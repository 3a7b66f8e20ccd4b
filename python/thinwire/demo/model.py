"""A small transformer that predicts the next byte of a text: 3.3 million parameters."""

import torch
from torch import nn
from torch.nn import functional

__all__ = ["ByteTransformer", "TransformerStage", "next_byte_loss"]

BYTE_VALUES = 256


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention followed by an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Applies the block to activations of shape (batch, position, width)."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # Each is (batch, head, position, channel).
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.expand(self.mlp_norm(x)))
        return torch.add(x, self.contract(hidden))


class ByteTransformer(nn.Module):
    """A decoder-only transformer that predicts the next byte.

    Args:
        context: The maximum number of input bytes in a sequence.
        width: The embedding dimension. It must be divisible by ``heads``.
        depth: The number of transformer blocks.
        heads: The number of attention heads.

    Attributes:
        tokens: The byte embedding.
        positions: The position embedding.
        blocks: The transformer blocks.
        norm: The final layer norm.
        head: The output projection onto the 256 byte values.
    """

    def __init__(self, context: int, width: int = 256, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTE_VALUES)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Computes the loss of predicting each byte from the bytes before it.

        Args:
            windows: Byte values as int64, of shape (batch, length). The length is at most
                ``context + 1``.

        Returns:
            The mean cross-entropy, as a scalar.
        """
        inputs, targets = windows[:, :-1], windows[:, 1:]
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        x = self.tokens(inputs) + self.positions(positions)
        return next_byte_loss(self.head(self.norm(self.blocks(x))), targets)


class TransformerStage(nn.Module):
    """One pipeline stage of a byte-level transformer.

    The input and output embeddings are tied: the first and last stages each hold a copy of
    ``tokens``.

    Args:
        stage: The index of this stage, from 0.
        stages: The number of stages.
        context: The number of input bytes in a sequence.
        width: The embedding dimension. It must be divisible by ``heads``.
        depth: The number of blocks in the whole model. Each stage has ``depth // stages``.
        heads: The number of attention heads.

    Attributes:
        first: Whether this is the first stage.
        last: Whether this is the last stage.
        tokens: The byte embedding. Only the first and last stages have it.
        positions: The position embedding. Only the first stage has it.
        blocks: This stage's transformer blocks.
        norm: The final layer norm in the last stage, and the identity elsewhere.
    """

    def __init__(
        self, stage: int, stages: int, context: int, width: int, depth: int, heads: int = 4
    ) -> None:
        super().__init__()
        self.first, self.last = stage == 0, stage == stages - 1
        if self.first or self.last:
            self.tokens = nn.Parameter(torch.randn(BYTE_VALUES, width) / width**0.5)
        if self.first:
            self.positions = nn.Parameter(torch.randn(context, width) / width**0.5)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth // stages)))
        self.norm = nn.LayerNorm(width) if self.last else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Runs this stage.

        Args:
            x: For the first stage, byte values of shape (batch, context). For the others, the
                previous stage's output.

        Returns:
            From the last stage, logits of shape (batch, context, 256). From the others, activations
            of shape (batch, context, width).
        """
        if self.first:
            x = functional.embedding(x, self.tokens) + self.positions
        x = self.norm(self.blocks(x))
        return functional.linear(x, self.tokens) if self.last else x


def next_byte_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Computes the loss of next-byte predictions.

    Args:
        logits: The predictions, of shape (batch, position, 256).
        targets: The actual next bytes as int64, of shape (batch, position).

    Returns:
        The mean cross-entropy, as a scalar.
    """
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
