import einops
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce
from seeded import initialized, losses, normal, report

model = torch.nn.Sequential(
    Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2),
    EinMix("b t c -> b t d", weight_shape="c d", bias_shape="d", c=12, d=5),
    Reduce("b t d -> b d", "max"),
)
x = normal(4, 3, 4, 6)


def loss():
    y = einops.repeat(model(x), "b d -> b d r", r=2)
    packed, _ = einops.pack([y, y[..., 0]], "b *")
    return einops.reduce(einops.einsum(packed, packed, "a i, b i -> a b"), "a b ->", "mean")


report("einops", losses(initialized(model), loss, lr=0.001))
