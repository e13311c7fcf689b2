"""A small inference engine with a loader of its own, and the weights that it takes."""

import torch
from torch import nn

SHAPES = {
    "embed": (21, 16),
    "head": (21, 16),
    "q": (32, 16),
    "k": (8, 16),
    "conv1d": (16, 24),
    "interleaved": (48, 16),
    "expert0": (16, 8),
    "expert1": (16, 8),
    "bias": (16,),
    "norm": (16,),
    "scale": (1,),
    "rotary": (4,),
}


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    full = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    return full | {"head": full["embed"].clone()}


class Engine(nn.Module):
    """One of `width` tensor-parallel ranks."""

    def __init__(self, place, width):
        super().__init__()
        self.place, self.width = place, width
        shapes = {
            "embed": (24 // width, 16),
            "qk": (32 // width + 4, 16),
            "linear": (24 // width, 16),
            "qkv": (3, 16 // width, 16),
            "experts": (2, 16, 8 // width),
            "bias": (16,),
            "norm": (16,),
            "scale": (1,),
        }
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.full(shape, 9, dtype=torch.bfloat16)))

    def load_weights(self, pairs):
        place, width = self.place, self.width
        for name, whole in pairs:
            if name in ("embed", "head"):  # tied, and padded
                rows = whole[place * len(self.embed) :][: len(self.embed)]
                self.embed.data[: len(rows)].copy_(rows)
                self.embed.data[len(rows) :].fill_(0)
            elif name == "q":
                self.qk.data[:-4].copy_(whole.narrow(0, place * 32 // width, 32 // width))
            elif name == "k":  # each of two heads is on half of the ranks
                self.qk.data[-4:] = whole.split(4)[place * 2 // width]
            elif name == "conv1d":
                self.linear.data.copy_(whole.t().chunk(width)[place].to(torch.bfloat16))
            elif name == "interleaved":  # as Megatron stores q, k and v: head by head
                heads = whole.view(8, 3, 2, 16).chunk(width)[place]
                self.qkv.data.copy_(heads.permute(1, 0, 2, 3).reshape(self.qkv.shape))
            elif name.startswith("expert"):
                with torch.no_grad():
                    self.experts[int(name[-1])].copy_(whole.chunk(width, 1)[place])
            elif name == "bias":
                self.bias.data.copy_(whole)
            elif name == "norm":
                self.norm.data.copy_(whole + 1)
            elif name == "scale":
                self.scale.data.fill_(whole.item())

    def bytes_taken(self):
        """In bfloat16, but in float32 for the two tensors that the loader computes with."""
        padding = len(self.embed) - len(
            range(21)[self.place * len(self.embed) :][: len(self.embed)]
        )
        elements = sum(own.numel() for own in self.parameters()) - 16 * padding
        return 2 * (elements + self.norm.numel() + 1)


def in_blocks(whole, block, dtype):
    """Quantise a whole tensor one block at a time. Returns it and its scales."""
    top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    rows, columns = (-(-extent // n) for extent, n in zip(whole.shape[-2:], block, strict=True))
    values, scales = whole.float().clone(), torch.zeros(*whole.shape[:-2], rows, columns)
    for row in range(rows):
        for column, own in enumerate(values.split(block[0], -2)[row].split(block[1], -1)):
            scales[..., row, column] = scale = own.abs().amax((-2, -1)) / top
            own.copy_((own / scale[..., None, None]).nan_to_num())
    return (values if dtype.is_floating_point else values.round()).to(dtype), scales
