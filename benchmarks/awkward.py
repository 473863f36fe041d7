"""Sample shapes on which convolution libraries are often far slower than usual."""

from .rows import LAYOUTS, PASSES, Layer, Row

Shape = tuple[int, ...]


def _make_rows(
    family: str, op: str, x: Shape, w: Shape, only: str = "", **args: object
) -> list[Row]:
    """Returns a layer's rows for the passes and layouts named in `only`. If it names no pass, all
    passes are used, and likewise for layouts."""
    layer = Layer(family, "x".join(map(str, w)), op, x, w, args)
    passes = [pass_kind for pass_kind in PASSES if pass_kind in only] or PASSES
    layouts = [layout for layout in LAYOUTS if layout in only] or LAYOUTS
    return [Row(layer, pass_kind, layout) for pass_kind in passes for layout in layouts]


def list_awkward_rows() -> list[Row]:
    stride_2 = {"stride": 2, "padding": 1}
    large_dilation = {"padding": 256, "dilation": 256, "padding_mode": "replicate"}
    return [
        *_make_rows("spanning", "conv2d", (32, 1, 60, 300), (100, 1, 4, 300), "input first"),
        *_make_rows(
            "spanning", "conv_transpose2d", (16, 64, 1, 1), (64, 3, 64, 64), "forward first"
        ),
        *_make_rows("stft", "conv1d", (2, 1, 220500), (2050, 1, 2048), "input first", stride=512),
        *_make_rows(
            "long reduction", "conv1d", (1, 80, 51968), (80, 80, 1024), "first", stride=256
        ),
        *_make_rows(
            "large weights", "conv2d", (1, 2048, 7, 7), (2048, 2048, 3, 3), "first", padding=1
        ),
        *_make_rows(
            "dilated", "conv2d", (1, 3, 42, 42), (593, 3, 19, 19), "last", dilation=4, padding=36
        ),
        *_make_rows(
            "dilated", "conv2d", (1, 64, 32, 32), (64, 64, 3, 3), "first", **large_dilation
        ),
        *_make_rows(
            "small groups", "conv2d", (8, 128, 56, 56), (128, 4, 3, 3), groups=32, **stride_2
        ),
        *_make_rows(
            "small groups", "conv2d", (8, 256, 28, 28), (256, 8, 3, 3), groups=32, **stride_2
        ),
        *_make_rows("strided 3d", "conv3d", (1, 32, 32, 48, 48), (64, 32, 3, 3, 3), **stride_2),
        *_make_rows("strided 3d", "conv3d", (2, 128, 8, 14, 14), (256, 128, 3, 3, 3), **stride_2),
        *_make_rows(
            "upsampling", "conv_transpose2d", (4, 128, 32, 32), (128, 64, 3, 3), "last", **stride_2
        ),
        *_make_rows(
            "upsampling", "conv_transpose2d", (1, 64, 96, 96), (64, 32, 3, 3), "last", **stride_2
        ),
        *_make_rows("narrowing", "conv2d", (8, 256, 56, 56), (64, 256, 1, 1), "first"),
        *_make_rows("narrowing", "conv2d", (8, 144, 56, 56), (24, 144, 1, 1), "first"),
        *_make_rows("narrowing", "conv2d", (8, 256, 56, 56), (512, 256, 1, 1), "first", stride=2),
    ]
