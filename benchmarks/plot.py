"""Draws the benchmarks' figures as SVG."""

import itertools

COLUMNS, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TITLE_HEIGHT = 3, 290, 80, 160, 20, 44
CHART_WIDTH, AXIS_WIDTH, PLOT_WIDTH, PLOT_HEIGHT, GRID = 460, 44, 396, 220, 50
RIVALS = ("#e8590c", "#862e9c", "#868e96", "#f2b705")
OURS, THEIRS, INK = "#0b7285", "#adb5bd", "#212529"


def bars(ratios):
    """Draws a panel of bars for each figure, three to a row. `ratios` is by figure, and then by router."""
    panel_height = TITLE_HEIGHT + ROW_HEIGHT * len(next(iter(ratios.values())))
    width, height = COLUMNS * PANEL_WIDTH, -(-len(ratios) // COLUMNS) * panel_height + 36
    shapes = []
    for index, (title, row) in enumerate(ratios.items()):
        x, y = index % COLUMNS * PANEL_WIDTH, index // COLUMNS * panel_height
        shapes += [f'<g transform="translate({x} {y})">', *_panel(title, row), "</g>"]
    return _svg(width, height, shapes, "Ratios to the best of the LLM routers (dashed line). Less is better.")


def curves(panels, xs, note):
    """Draws a panel of curves over `xs` for each title. `panels` is by title, and then by router."""
    top = max(y for panel in panels.values() for ys in panel.values() for y in ys)
    shapes = []
    for index, (title, panel) in enumerate(panels.items()):
        shapes += [
            f'<g transform="translate({index * CHART_WIDTH} 0)">',
            *_chart(title, panel, xs, top),
            "</g>",
        ]
    return _svg(len(panels) * CHART_WIDTH, TITLE_HEIGHT + PLOT_HEIGHT + 96, shapes, note)


def _svg(width, height, shapes, note):
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>',
            f'<rect width="{width}" height="{height}" fill="white"/>',
            *shapes,
            f'<text x="12" y="{height - 12}">{note}</text>',
            "</svg>\n",
        ]
    )


def _chart(title, panel, xs, top):
    bottom, colours = TITLE_HEIGHT + PLOT_HEIGHT, itertools.cycle(RIVALS)

    def point(x, y):
        return AXIS_WIDTH + PLOT_WIDTH * x / xs[-1], bottom - PLOT_HEIGHT * y / top

    yield f'<text x="12" y="26" font-weight="bold">{title}</text>'
    for y in range(0, int(top) + 1, GRID):
        at = point(0, y)[1]
        yield f'<path d="M{AXIS_WIDTH} {at:.0f}h{PLOT_WIDTH}" stroke="#e9ecef"/>'
        yield f'<text x="{AXIS_WIDTH - 6}" y="{at + 4:.0f}" text-anchor="end">{y}</text>'
    for x in xs:
        yield f'<text x="{point(x, 0)[0]:.0f}" y="{bottom + 16}" text-anchor="middle">{x}</text>'
    for index, (name, ys) in enumerate(panel.items()):
        colour, dashes = OURS if name.startswith("capq") else next(colours), 5 if "," in name else 0
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = " ".join("{:.0f},{:.0f}".format(*point(x, y)) for x, y in zip(xs, ys, strict=True))
        left, down = AXIS_WIDTH + index // 2 * 140, bottom + 38 + index % 2 * 18
        yield f'<polyline points="{points}" {stroke}/><path d="M{left} {down - 4}h16" {stroke}/>'
        yield f'<text x="{left + 20}" y="{down}">{name}</text>'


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
