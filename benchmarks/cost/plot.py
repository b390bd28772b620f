"""Ratios as an SVG: a panel of bars for each figure, three to a row."""

COLUMNS, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TITLE_HEIGHT = 3, 290, 80, 160, 20, 44
OURS, THEIRS, INK = "#0b7285", "#adb5bd", "#212529"


def bars(ratios):
    """`ratios` is by figure, and then by router."""
    panel_height = TITLE_HEIGHT + ROW_HEIGHT * len(next(iter(ratios.values())))
    width, height = COLUMNS * PANEL_WIDTH, -(-len(ratios) // COLUMNS) * panel_height + 36
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (title, row) in enumerate(ratios.items()):
        x, y = index % COLUMNS * PANEL_WIDTH, index // COLUMNS * panel_height
        shapes += [f'<g transform="translate({x} {y})">', *_panel(title, row), "</g>"]
    note = "Ratios to the best of the LLM routers (dashed line). Less is better."
    shapes.append(f'<text x="12" y="{height - 12}">{note}</text>')
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(title, row):
    unit = BAR_WIDTH / max(row.values())
    yield f'<text x="12" y="30" font-weight="bold">{title}</text>'
    for index, (name, ratio) in enumerate(row.items()):
        y, colour = TITLE_HEIGHT + index * ROW_HEIGHT, OURS if name.startswith("capq") else THEIRS
        yield f'<text x="12" y="{y + 11}">{name}</text>'
        yield f'<rect x="{LABEL_WIDTH}" y="{y}" width="{ratio * unit:.0f}" height="14" fill="{colour}"/>'
        yield f'<text x="{LABEL_WIDTH + BAR_WIDTH + 8}" y="{y + 11}">{ratio:.2f}</text>'
    line = f"M{LABEL_WIDTH + unit:.0f} {TITLE_HEIGHT - 4}v{ROW_HEIGHT * len(row)}"
    yield f'<path d="{line}" stroke="{INK}" stroke-dasharray="3"/>'
