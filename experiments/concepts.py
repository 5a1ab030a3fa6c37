"""Draw the diagram of docs/concepts.md. Run it with `python -m experiments.concepts`."""

import torch
from matplotlib.patches import Rectangle
from torch import nn

import noisytorch as nt
from experiments.figures import panels, save

DIGITAL, ANALOG, ERROR = "#e8e8e8", "#cfe3f5", "#fbd9b5"
AGES = {"1 minute": 60, "1 hour": 3600, "1 day": 86_400, "1 year": 31_557_600}
CENTRED = {"ha": "center", "va": "center"}
POINTER = {"arrowstyle": "->", "color": "0.3"}


def canvas(axes, title):
    axes.set(xlim=(0, 12), ylim=(0, 8), title=title)
    axes.axis("off")


def box(axes, corner, size, colour, text="", **style):
    axes.add_patch(Rectangle(corner, *size, facecolor=colour, edgecolor="0.3"))
    axes.text(corner[0] + size[0] / 2, corner[1] + size[1] / 2, text, **CENTRED, **style)


def arrow(axes, start, end):
    axes.annotate("", end, start, arrowprops=POINTER)


def tiles(axes):
    canvas(axes, "A matrix lies on tiles, and a tile is a grid of cells")
    for x in (0.1, 1.5):
        for y in (2.6, 4.0, 5.4):
            box(axes, (x, y), (1.3, 1.3), ANALOG, "tile")
    axes.text(1.45, 1.9, "one layer's\nweight matrix", **CENTRED)
    for start, end in (((2.8, 6.7), (3.7, 7.7)), ((2.8, 5.4), (3.7, 0.2))):
        axes.plot(*zip(start, end, strict=True), ":", color="0.5")
    axes.add_patch(Rectangle((3.7, 0.2), 8.2, 7.5, fill=False, edgecolor="0.5", linestyle=":"))

    rows, columns = (3.3, 4.3, 5.3, 6.3), (7.2, 8.4, 9.6, 10.8)
    box(axes, (5.2, 2.7), (0.9, 4.2), ERROR, "input converters", rotation=90)
    box(axes, (6.6, 1.6), (4.8, 0.8), ERROR, "output converters")
    for y in rows:
        arrow(axes, (4.5, y), (5.2, y))
        axes.plot((6.1, 11.3), (y, y), color="0.3")
        axes.plot(columns, [y] * len(columns), "o", markersize=10, color="C0", zorder=3)
    for x in columns:
        axes.plot((x, x), (2.4, 6.7), color="0.3")
        arrow(axes, (x, 1.6), (x, 0.9))
    axes.text(4.2, 4.8, "inputs drive the rows", rotation=90, **CENTRED)
    axes.text(9, 0.6, "each column gives one sum", **CENTRED)
    axes.annotate("a cell holds one weight", (9.5, 6.45), (6.2, 7.15), arrowprops=POINTER)


def sites(axes):
    canvas(axes, "A site applies a law to a layer's outputs")
    chain = [("weight\nlayer", ANALOG), ("site", ERROR), ("ReLU", DIGITAL)]
    for at, (text, colour) in enumerate([*chain, *chain[:2]]):
        box(axes, (0.6 + 2.25 * at, 5.4), (1.7, 1.5), colour, text)
    for at in range(6):
        arrow(axes, (0.05 + 2.25 * at, 6.15), (0.6 + 2.25 * at, 6.15))
    for start, end in (((2.85, 5.4), (0.3, 3.9)), ((4.55, 5.4), (11.7, 3.9))):
        axes.plot(*zip(start, end, strict=True), ":", color="0.5")
    axes.add_patch(Rectangle((0.3, 0.9), 11.4, 3, fill=False, edgecolor="0.5", linestyle=":"))

    steps = ["clip to\nthe range", "apply the law:\nsignal + noise", "round in\na converter"]
    for at, text in enumerate(steps):
        box(axes, (1 + 3.55 * at, 1.9), (2.9, 1.6), ERROR, text)
    for at in range(4):
        arrow(axes, (0.35 + 3.55 * at, 2.7), (1 + 3.55 * at, 2.7))
    for x in (2.45, 9.55):
        axes.text(x, 1.4, "optional", style="italic", **CENTRED)


def ranges(axes):
    site = nt.NeuronNoise(nt.Noise())
    site.range = nt.Range(full_scale=1.0, bits=3)
    signal = torch.linspace(-1.6, 1.6, 1000)
    axes.axvspan(-1, 1, color=DIGITAL)
    axes.plot(signal, signal, ":", color="0.4")
    axes.plot(signal, site(signal), color="C1", linewidth=2)
    axes.annotate("", (1, -1.4), (-1, -1.4), arrowprops={"arrowstyle": "<->"})
    axes.text(0, -1.25, "the range", **CENTRED)
    axes.text(1.35, 0.8, "clipping", **CENTRED)
    axes.text(-0.35, 0.35, "rounding\nto 3 bits", **CENTRED)
    axes.set_xticks([-1, 0, 1], ["\N{MINUS SIGN}full scale", "0", "+full scale"])
    axes.set(yticks=[], xlabel="Signal", ylabel="What the converter passes on")
    axes.set_title("A signal must fit into a range")


def chips(axes):
    layer, inputs = nn.Linear(8, 8).eval(), torch.randn(256, 8)
    clean = layer(inputs).detach()
    nt.deploy(layer, nt.Crossbar(nt.PCM(drift_compensation=True)), inputs)

    def error(layer):
        return 100 * (layer(inputs) - clean).norm() / clean.norm()

    ages = list(AGES.values())
    values = nt.evaluate(layer, error, chips=8, ages=ages).values
    others = axes.semilogx(ages, values[:, 1:], "o-", color="0.7")
    held = axes.semilogx(ages, values[:, 0], "o-", color="C0", linewidth=2.5)
    axes.legend([held[0], others[0]], ["one held chip", "other chips of the same design"])
    axes.set_xticks(ages, list(AGES))
    axes.minorticks_off()
    axes.set(xlabel="Age: the time since programming", ylabel="Error of a layer's output (%)")
    axes.set_title("Chips differ from each other, and change with age")


def main():
    torch.manual_seed(0)
    figure, places = panels(2, 2, size=(5, 3.4))
    for draw, axes in zip((tiles, sites, ranges, chips), places, strict=True):
        draw(axes)
    save(figure, "concepts")


if __name__ == "__main__":
    main()
