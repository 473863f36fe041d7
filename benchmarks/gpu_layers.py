"""Layers of common networks for the GPU, besides those of workloads.json."""

from .rows import Layer


def _make_layer(family, name, input, weight, stride=1, padding=None, dilation=1, groups=1, **args):
    """The default padding keeps the size. A family named "transposed" is transposed."""
    if padding is None:
        padding = [dilation * (taps - 1) // 2 for taps in weight[2:]]
    op = f"conv{'_transpose' * (family == 'transposed')}{len(weight) - 2}d"
    args |= {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Layer(family, name, op, input, weight, args)


# The cost models are fitted to these and to the workloads.
TUNING_LAYERS = [
    _make_layer("dense", "resnet-28", (64, 128, 28, 28), (128, 128, 3, 3)),
    _make_layer("dense", "resnet-7", (128, 512, 7, 7), (512, 512, 3, 3)),
    _make_layer("dense", "diffusion-320", (4, 320, 64, 64), (320, 320, 3, 3)),
    _make_layer("dense", "densenet-growth", (64, 128, 28, 28), (32, 128, 3, 3)),
    _make_layer("dense", "hrnet-48", (32, 48, 96, 72), (48, 48, 3, 3)),
    _make_layer("dense", "inception-1x7", (128, 160, 17, 17), (192, 160, 1, 7)),
    _make_layer("dense", "vgg-rgb", (32, 3, 224, 224), (64, 3, 3, 3)),
    _make_layer("pointwise", "resnet-reduce", (128, 1024, 14, 14), (256, 1024, 1, 1)),
    _make_layer("pointwise", "resnet-7-expand", (128, 512, 7, 7), (2048, 512, 1, 1)),
    _make_layer("pointwise", "mobilenet-expand", (64, 24, 56, 56), (144, 24, 1, 1)),
    _make_layer("strided", "resnet-shortcut", (64, 256, 56, 56), (512, 256, 1, 1), 2),
    _make_layer("strided", "yolo-down", (16, 64, 160, 160), (128, 64, 3, 3), 2),
    _make_layer("strided", "mobilenet-stem", (128, 3, 224, 224), (32, 3, 3, 3), 2),
    _make_layer("strided", "convnext-down", (64, 96, 56, 56), (192, 96, 2, 2), 2, 0),
    _make_layer("depthwise", "mobilenet-14", (256, 384, 14, 14), (384, 1, 3, 3), groups=384),
    _make_layer("depthwise", "mobilenet-down", (64, 96, 112, 112), (96, 1, 3, 3), 2, groups=96),
    _make_layer("depthwise", "convnext-7", (256, 768, 7, 7), (768, 1, 7, 7), groups=768),
    _make_layer("depthwise", "van-dilated", (64, 64, 56, 56), (64, 1, 7, 7), dilation=3, groups=64),
    _make_layer("grouped", "resnext-8", (64, 256, 28, 28), (256, 8, 3, 3), groups=32),
    _make_layer("grouped", "regnet-56", (64, 224, 28, 28), (224, 56, 3, 3), groups=4),
    _make_layer("1d", "wav2vec-down", (16, 512, 3199), (512, 512, 3), 2, 0),
    _make_layer("1d", "wav2vec-stem", (16, 1, 64000), (512, 1, 10), 5, 0),
    _make_layer("1d", "conformer-depthwise", (64, 512, 499), (512, 1, 31), groups=512),
    _make_layer("3d", "r2plus1d-temporal", (16, 144, 8, 28, 28), (64, 144, 3, 1, 1)),
    _make_layer("transposed", "decoder-3x3", (32, 128, 33, 33), (128, 64, 3, 3), 2, 1),
    _make_layer("filter", "gabor-bank", (16, 1, 512, 512), (8, 1, 11, 11)),
]

# Nothing is fitted to these.
HELD_OUT_LAYERS = [
    _make_layer("dense", "vgg-56", (32, 256, 56, 56), (256, 256, 3, 3)),
    _make_layer("dense", "wide-resnet", (256, 160, 32, 32), (160, 160, 3, 3)),
    _make_layer("dense", "yolo-40", (32, 192, 40, 40), (192, 192, 3, 3)),
    _make_layer("dense", "esrgan-growth", (8, 96, 128, 128), (32, 96, 3, 3)),
    _make_layer("pointwise", "resnet-28-reduce", (128, 512, 28, 28), (128, 512, 1, 1)),
    _make_layer("pointwise", "efficientnet-expand", (128, 112, 14, 14), (672, 112, 1, 1)),
    _make_layer("strided", "patchgan", (32, 64, 128, 128), (128, 64, 4, 4), 2, 1),
    _make_layer("strided", "convnext-stem", (128, 3, 224, 224), (96, 3, 4, 4), 4, 0),
    _make_layer("strided", "yolo-stem", (16, 3, 640, 640), (48, 3, 6, 6), 2, 2),
    _make_layer("depthwise", "xception", (64, 728, 19, 19), (728, 1, 3, 3), groups=728),
    _make_layer("depthwise", "mnasnet-5x5", (128, 120, 28, 28), (120, 1, 5, 5), groups=120),
    _make_layer("depthwise", "convmixer-9x9", (32, 256, 32, 32), (256, 1, 9, 9), groups=256),
    _make_layer("grouped", "regnet-24", (128, 216, 28, 28), (216, 24, 3, 3), groups=9),
    _make_layer("grouped", "resnext-down", (64, 256, 56, 56), (256, 8, 3, 3), 2, groups=32),
    _make_layer("1d", "tacotron-5", (64, 512, 400), (512, 512, 5)),
    _make_layer("1d", "encodec-down", (16, 64, 12000), (128, 64, 8), 4, 2),
    _make_layer("1d", "tasnet-depthwise", (16, 512, 4000), (512, 1, 3), dilation=8, groups=512),
    _make_layer("3d", "vnet", (4, 64, 32, 32, 32), (64, 64, 3, 3, 3)),
    _make_layer("3d", "mri-stem", (4, 4, 64, 96, 96), (32, 4, 3, 3, 3)),
    _make_layer("transposed", "pix2pix-up", (32, 512, 16, 16), (512, 128, 4, 4), 2, 1),
    _make_layer("transposed", "unet3d-up", (4, 128, 16, 24, 24), (128, 64, 2, 2, 2), 2, 0),
    _make_layer(
        "padded", "style-reflect", (8, 64, 128, 128), (64, 64, 3, 3), padding_mode="reflect"
    ),
    _make_layer("padded", "weather", (8, 48, 90, 180), (48, 48, 5, 5), padding_mode="circular"),
]
