"""Models from third-party libraries, with seeded random weights. Nothing is downloaded."""

from functools import partial

import torch
from torch import Tensor, nn

from .rows import ModelRow


class Logits(nn.Module):
    """A classifier of transformers', as a function from one tensor to one tensor."""

    def __init__(self, family: str, **settings: object) -> None:
        import transformers

        super().__init__()
        config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
        self.model = getattr(transformers, f"{family}ForImageClassification")(config)

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image).logits


class SpeechLogits(nn.Module):
    """wav2vec 2.0 Base, as a function from samples to the logits of characters."""

    def __init__(self) -> None:
        from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

        super().__init__()
        self.model = Wav2Vec2ForCTC(Wav2Vec2Config())

    def forward(self, samples: Tensor) -> Tensor:
        return self.model(samples).logits


def make_efficientnet() -> nn.Module:
    logits = Logits("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    # This computes the same mean. The model's pooling window is larger than the image, which
    # OpenVINO rejects.
    logits.model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return logits


def make_unet() -> nn.Module:
    """As in MONAI's spleen tutorial, with the default norm."""
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


def make_vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)


def make_hifi_gan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig())


BUILDERS = {
    "resnet-18": partial(
        Logits, "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "resnet-50": partial(Logits, "ResNet"),
    "regnet-y-800mf": partial(
        Logits, "RegNet", depths=[1, 3, 8, 2], hidden_sizes=[64, 128, 320, 768], groups_width=16
    ),
    "mobilenet-v2": partial(Logits, "MobileNetV2"),
    "efficientnet-b0": make_efficientnet,
    "convnext-t": partial(Logits, "ConvNext", layer_scale_init_value=0.3),
    "unet-3d": make_unet,
    "vae-decoder": make_vae_decoder,
    "hifi-gan": make_hifi_gan,
    "wav2vec2": SpeechLogits,
}


def build_model(row: ModelRow) -> tuple[nn.Module, Tensor]:
    """Returns the model, ready for inference, and its input.

    Activations keep their magnitude from layer to layer, as in a trained model. Under some
    libraries' default initialization they decay to subnormal numbers, which are slow and make the
    comparison of results meaningless.
    """
    torch.manual_seed(0)
    model = BUILDERS[row.model]().eval().requires_grad_(False)
    x = torch.from_numpy(row.make_input())
    for layer in model.modules():
        if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear):
            layer.reset_parameters()
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.bias.uniform_(0, 1)
            layer.train().momentum = 1.0
    if any(layer.training for layer in model.modules()):
        model(x[:1])
    return model.eval(), x
