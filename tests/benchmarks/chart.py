"""A horizontal bar chart, as SVG that reads on a light or a dark page."""

from html import escape

WIDTH, LEFT, ROW, TOP = 720, 140, 28, 44


def bar_chart(title, figures):
    height, scale = TOP + ROW * len(figures) + 10, (WIDTH - LEFT - 70) / max(figures.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="system-ui, sans-serif" font-size="14" fill="#24292f">',
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>',
        f'<text x="{LEFT}" y="26" font-weight="600">{escape(title)}</text>',
    ]
    for row, (name, figure) in enumerate(sorted(figures.items(), key=lambda item: item[1])):
        y, width = TOP + row * ROW, figure * scale
        colour = "#0969da" if name.startswith("reactor") else "#8c959f"
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="20" rx="2" fill="{colour}"/>',
            f'<text x="{LEFT + width + 8:.1f}" y="{y + 15}">{figure:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
