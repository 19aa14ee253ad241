"""Refining the mask of a model with a `CoarsePixelDecoder`. This is not in the HDC paper.

HSD is HDC's hierarchical semantic decoder. Shapes: I images, B expressions.
"""

from torch import Tensor, nn

from hdc_venice.hdc.layers import MLP, matmul_per_image, resize_bilinear


class DetailHead(nn.Module):
    """Upsample HSD's mask to stride 4 and refine its edges, in a model without object proposals."""

    def __init__(self, *, hidden_dim: int, detail_dim: int) -> None:
        super().__init__()
        self.kernel = MLP(hidden_dim, hidden_dim, detail_dim, activation="gelu")

    def forward(self, embedding: Tensor, logits: Tensor, detail: Tensor) -> Tensor:
        """
        Args:
            embedding: (B, C) HSD's last query, pooled.
            logits: (B, h, w) HSD's mask at stride 16.
            detail: (I, H, W, D) the detail map at stride 4.

        Returns:
            (B, H, W) mask logits.
        """
        size = detail.shape[1:3]
        edge_logits = matmul_per_image(self.kernel(embedding)[:, None], detail.flatten(1, 2))
        upsampled_logits = resize_bilinear(logits[:, None], size).flatten(2)
        return (upsampled_logits + edge_logits).view(-1, *size)
