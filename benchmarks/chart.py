"""Draws timings as an SVG of bars: the median, with a line from the least to the most."""

import statistics
from html import escape

_LEFT, _WIDTH, _ROW = 250, 380, 22


def bars(groups):
    """Each group is drawn to its own scale."""
    parts, y = [], 6
    for title, timings in groups.items():
        y += _ROW
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        scale = _WIDTH / max(max(times) for times in timings.values())
        for name, times in timings.items():
            y += _ROW
            median, least, most = statistics.median(times), min(times), max(times)
            colour = "#2563eb" if name.startswith("Perdure") else "#a8b0bd"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{median * scale:.0f}" height="16" '
                f'fill="{colour}"/>',
                f'<path d="M{_LEFT + least * scale:.0f} {y - 5}H{_LEFT + most * scale:.0f}" '
                'stroke="#111"/>',
                f'<text x="{_LEFT + most * scale + 8:.0f}" y="{y}">{median:.1f} ms</text>',
            ]
        y += 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y + 8}" font-size="13" '
        'font-family="sans-serif">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
