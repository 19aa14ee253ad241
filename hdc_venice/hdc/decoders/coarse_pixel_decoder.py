"""A pixel decoder that is cheap enough to train on a CPU. This is not in the HDC paper.

Shapes: I images, C channels.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from hdc_venice.acceleration.linear import apply_with_activation
from hdc_venice.hdc.decoders.pixel_decoder import ChannelsLastGroupNorm, DeformableEncoder
from hdc_venice.hdc.layers import (
    apply_channels_first,
    downsample_2x,
    get_coordinate_grid,
    resize_like,
)


class CoarsePixelDecoder(DeformableEncoder):
    """Deformable attention at strides 64, 32 and 16, and a small detail map at stride 4."""

    def __init__(
        self,
        *,
        in_channels: Sequence[int],
        hidden_dim: int,
        num_heads: int,
        num_layers: int,
        detail_dim: int,
    ) -> None:
        stride4_channels, stride8_channels, stride16_channels, stride32_channels = in_channels
        super().__init__(
            [stride32_channels, stride32_channels, stride16_channels],
            hidden_dim=hidden_dim,
            num_heads=num_heads,
            num_layers=num_layers,
        )
        self.place = nn.Linear(4, hidden_dim, bias=False)  # The position embedding.
        # Projections to the detail map from strides 16, 8 and 4.
        self.from_cells = nn.Linear(hidden_dim, detail_dim)
        self.from_middle = nn.Linear(stride8_channels, detail_dim)
        self.from_fine = nn.Linear(stride4_channels, detail_dim, bias=False)
        self.norm = ChannelsLastGroupNorm(detail_dim)
        self.smooth = nn.Conv2d(detail_dim, detail_dim, 3, padding=1)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """
        Args:
            features: (I, H, W, C) maps at strides 4, 8, 16 and 32.

        Returns:
            (I, H, W, hidden_dim) maps at strides 64, 32 and 16, then the (I, H, W, detail_dim)
            map at stride 4.
        """
        stride4, stride8, stride16, stride32 = features
        levels = self.encode_levels([downsample_2x(stride32), stride32, stride16])
        # Deformable attention uses positions only for sampling, but the semantic decoder needs them
        # in the features.
        levels = [x + self.place(get_coordinate_grid(*x.shape[1:3], x.device)) for x in levels]
        detail = apply_with_activation(self.from_middle, stride8, "relu")
        detail = detail + resize_like(self.from_cells(levels[-1]), stride8)
        detail = self.norm(self.from_fine(stride4) + resize_like(detail, stride4)).relu()
        return [*levels, apply_channels_first(self.smooth, detail)]
