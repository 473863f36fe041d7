"""Draws padding.svg with `convlib.pad` itself. Run it as ``python -m docs.padding``."""

from pathlib import Path

import numpy as np

import convlib

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
SIZE, WIDTH, ELEMENT_SIZE, PANEL_STRIDE = 4, 2, 18, 160

shapes = []
for panel, mode in enumerate(MODES):
    padded = convlib.pad(np.arange(1, SIZE**2 + 1).reshape(SIZE, SIZE), (WIDTH, WIDTH), mode)
    shapes.append(f'<g transform="translate({8 + panel * PANEL_STRIDE} 28)">')
    shapes.append(
        f'<text x="{len(padded) * ELEMENT_SIZE // 2}" y="-9" font-size="14">{mode}</text>'
    )
    for (row, column), value in np.ndenumerate(padded):
        down, across = divmod(value - 1, SIZE)
        colour = f"hsl({30 + 75 * across},75%,{88 - 10 * down}%)" if value else "#eee"
        x, y = column * ELEMENT_SIZE, row * ELEMENT_SIZE
        shapes.append(
            f'<path d="M{x} {y}h{ELEMENT_SIZE}v{ELEMENT_SIZE}H{x}z" fill="{colour}"/>'
            f'<text x="{x + ELEMENT_SIZE // 2}" y="{y + 13}">'
            f"{chr(96 + value) if value else 0}</text>"
        )
    corner, side = WIDTH * ELEMENT_SIZE, SIZE * ELEMENT_SIZE
    frame = f"M{corner} {corner}h{side}v{side}H{corner}z"
    shapes.append(f'<path d="{frame}" fill="none" stroke="black" stroke-width="2"/></g>\n')
Path(__file__).with_suffix(".svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {len(MODES) * PANEL_STRIDE} 180" '
    'font-family="sans-serif" font-size="11" text-anchor="middle">\n'
    f'<rect width="100%" height="100%" fill="white"/>{"".join(shapes)}</svg>\n'
)
