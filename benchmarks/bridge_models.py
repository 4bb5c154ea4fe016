"""Models as their libraries build them, for the bridge's benchmark and, when `tiny`, its tests."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Job(NamedTuple):
    model: nn.Module
    #: Takes the model, compiled or not, and a batch.
    loss: Callable
    #: Draws a batch, of the usual size unless it is given another.
    batch: Callable


def _images(model, batch, side):
    return Job(
        model,
        lambda model, x, y: F.cross_entropy(model(x), y),
        lambda batch=batch: (torch.randn(batch, 3, side, side), torch.randint(10, (batch,))),
    )


def _without_dropout(model):
    """Treadle draws other masks than PyTorch, and the tests compare every number."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def bert(tiny=False):
    """BERT-mini with its dropout, classifying 16 padded texts of 64 tokens."""
    from transformers import BertConfig, BertForSequenceClassification

    width, layers, words, batch, length = (16, 1, 50, 3, 7) if tiny else (256, 4, 30522, 16, 64)
    config = BertConfig(
        vocab_size=words,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=4 * width,
    )
    model = BertForSequenceClassification(config)

    def draw(batch=batch, length=length):
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
        return torch.randint(1, words, (batch, length)), mask.long(), torch.randint(2, (batch,))

    return Job(
        _without_dropout(model) if tiny else model,
        lambda model, ids, mask, y: model(input_ids=ids, attention_mask=mask, labels=y).loss,
        draw,
    )


def llama_lora(tiny=False):
    """A Llama of 4 layers of width 192 with LoRA of rank 8, on 8 texts of 128 tokens."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, words, batch, length = (24, 1, 50, 2, 9) if tiny else (192, 4, 2048, 8, 128)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return Job(
        get_peft_model(LlamaForCausalLM(config), lora),
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        lambda batch=batch: (torch.randint(words, (batch, length)),),
    )


def vit(tiny=False):
    """timm's ViT of 6 layers of width 96, on 32 images of 32 pixels in patches of 4."""
    from timm.models import VisionTransformer

    width, depth, batch, side = (12, 1, 3, 8) if tiny else (96, 6, 32, 32)
    model = VisionTransformer(side, 4, num_classes=10, embed_dim=width, depth=depth, num_heads=3)
    return _images(model, batch, side)


def convnext(tiny=False):
    """timm's ConvNeXt-Atto, on 32 images of 64 pixels."""
    import timm

    options = {"depths": (1, 1, 0, 0), "dims": (8, 8, 8, 8), "ls_init_value": 0.5} if tiny else {}
    model = timm.create_model("convnext_atto", num_classes=10, **options)
    return _images(model, *((2, 32) if tiny else (32, 64)))


def resnet(tiny=False):
    """torchvision's ResNet-18, on 32 images of 32 pixels."""
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.BasicBlock, [1 if tiny else 2] * 4, num_classes=10)
    if tiny:
        model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(128, 10)
    return _images(model, *((4, 16) if tiny else (32, 32)))


def mobilenet(tiny=False):
    """torchvision's MobileNetV3-Small, on 32 images of 64 pixels."""
    from torchvision.models import mobilenet_v3_small, mobilenetv3

    if not tiny:
        return _images(mobilenet_v3_small(num_classes=10), 32, 64)
    block = mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "HS", 1, 1, 1.0), block(8, 5, 16, 8, False, "RE", 2, 1, 1.0)]
    return _images(mobilenetv3.MobileNetV3(blocks, 16, num_classes=10, dropout=0), 4, 16)


def mixer(tiny=False):
    """An MLP-Mixer of 4 blocks of width 64 in einops' layers, on 64 images of 32 pixels."""
    from einops import rearrange
    from einops.layers.torch import Rearrange, Reduce

    width, depth, batch, side = (8, 1, 3, 8) if tiny else (64, 4, 64, 32)
    tokens = (side // 4) ** 2

    def mlp(size):
        return nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
            self.tokens, self.channels = mlp(tokens), mlp(width)

        def forward(self, x):
            mixed = self.tokens(rearrange(self.norms[0](x), "b n c -> b c n"))
            x = x + rearrange(mixed, "b c n -> b n c")
            return x + self.channels(self.norms[1](x))

    model = nn.Sequential(
        Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4),
        nn.Linear(48, width),
        *(Block() for _ in range(depth)),
        Reduce("b n c -> b c", "mean"),
        nn.Linear(width, 10),
    )
    return _images(model, batch, side)


def ode(tiny=False):
    """A neural ODE of width 64, through 10 steps of torchdiffeq's RK4 on 256 points."""
    from torchdiffeq import odeint

    width, steps, batch = (8, 2, 5) if tiny else (64, 10, 256)

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            hidden = [nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
            self.net = nn.Sequential(*hidden, nn.Linear(width, 2))

        def forward(self, t, y):
            return self.net(y)

    class Flow(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = Field()
            self.register_buffer("times", torch.linspace(0, 1, steps + 1))

        def forward(self, start):
            return odeint(self.field, start, self.times, method="rk4")[-1]

    return Job(
        Flow(),
        lambda model, start, end: F.mse_loss(model(start), end),
        lambda batch=batch: (torch.randn(batch, 2), torch.randn(batch, 2)),
    )


JOBS = {
    job.__name__: job for job in (bert, llama_lora, vit, convnext, resnet, mobilenet, mixer, ode)
}
