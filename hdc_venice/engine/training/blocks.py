"""The blocks of HDC that `MODEL.HDC.TRAIN.COMPILE` compiles."""

from torch import nn

from hdc_venice.acceleration.compilation import CompiledBlocks
from hdc_venice.hdc.decoders.pixel_decoder import ChannelsLastGroupNorm, DeformableLayer
from hdc_venice.hdc.decoders.semantic_decoder import DecoderLayer, SemanticDecoder
from hdc_venice.hdc.encoders.fusion import PixelWordAttention
from hdc_venice.hdc.encoders.swin import Swin, SwinBlock
from hdc_venice.hdc.network import Network

# The name of the method to compile, by module class.
COMPILED_METHODS: dict[type[nn.Module], str] = {
    # `SwinBlock.forward` reads a drop-path probability that differs in each block, so compiling it
    # would give every block its own graph.
    SwinBlock: "apply_branches",
    PixelWordAttention: "forward",
    DeformableLayer: "forward",
    DecoderLayer: "forward",
    ChannelsLastGroupNorm: "forward",
    nn.LayerNorm: "forward",
}


def compile_blocks(network: Network) -> CompiledBlocks:
    """Compile the blocks that process feature maps. A backbone other than Swin stays eager."""
    roots = [
        module
        for module in network.get_image_modules()
        if module is not network.backbone or isinstance(module, Swin)
    ]
    if isinstance(network.decoder, SemanticDecoder):
        roots.append(network.decoder.levels)
    return CompiledBlocks(roots, COMPILED_METHODS)
