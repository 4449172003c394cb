"""What every figure shares: type, colours and a page that prints well."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib import font_manager, ticker
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from partitioner.reporting.escapes import one_line, shortened

P = ParamSpec("P")
POINTS = 8
# Dark, light and middling, so that they differ in greyscale and for the colour-blind too.
DARK = "#004488"
LIGHT = "#EECC66"
MIDDLE = "#BB5566"
PALE = "#E8E8E8"
MACHINE_COLOURS = {"device": DARK, "edge": PALE, "server": MIDDLE}
_BLACK_MARK: dict[str, Any] = {"color": "black", "linestyle": ""}
STAR = dict(_BLACK_MARK, marker="*", markersize=8, markeredgewidth=0)
CROSS = dict(_BLACK_MARK, marker="x", markersize=7, markeredgewidth=0.7, label="Not allowed")
RING = dict(_BLACK_MARK, marker="o", markerfacecolor="none", markeredgewidth=0.5)
_FONTS = ["STIXGeneral", "DejaVu Sans"]
_STYLE: dict[Any, Any] = {
    "font.family": _FONTS,
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize", "legend.fontsize"), POINTS),
    **dict.fromkeys(
        ("axes.linewidth", "xtick.major.width", "ytick.major.width", "patch.linewidth"), 0.5
    ),
    **dict.fromkeys(
        ("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2
    ),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlepad": 3,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
    "legend.borderpad": 0.3,
    "legend.borderaxespad": 0.1,
    "legend.labelspacing": 0.2,
    "hatch.linewidth": 0.4,
    "lines.linewidth": 1.0,
    "lines.markersize": 4,
    "savefig.dpi": 300,
    # Names are text, whatever dollar signs they hold; and TrueType is what publishers accept.
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}


def _style() -> Any:
    """The same whatever the user's own settings are."""
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if "backend" not in key}
    return mpl.rc_context(defaults | _STYLE)


class PaperFigure(Figure):
    """A matplotlib figure that embeds its fonts when saved, and shows itself in a notebook."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with _style():
            super().savefig(*args, **kwargs)

    def render(self, kind: str, **options: Any) -> bytes:
        """The bytes of a `pdf` or a `png`, with no date in them."""
        metadata = {"CreationDate": None} if kind == "pdf" else {}
        self.savefig(content := io.BytesIO(), format=kind, metadata=metadata, **options)
        return content.getvalue()

    def render_both(self) -> dict[str, bytes]:
        """The `png` and the `pdf`, laid out once."""
        engine = self.get_layout_engine()
        picture = self.render("png")
        self._layout_engine = None
        try:
            return {"png": picture, "pdf": self.render("pdf")}
        finally:
            self._layout_engine = engine

    def _repr_png_(self) -> bytes:
        return self.render("png", dpi=150)


def page(
    width_in: float, height_in: float, panels: int = 1, **options: Any
) -> tuple[PaperFigure, Any]:
    """A figure, and its panels from top to bottom."""
    figure = PaperFigure((width_in, height_in), layout="constrained")
    FigureCanvasAgg(figure)
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02)  # type: ignore[union-attr, call-arg]
    return figure, figure.subplots(panels, sharex=True, squeeze=False, **options)[:, 0]


def styled(draw: Callable[P, PaperFigure]) -> Callable[P, PaperFigure]:
    """Draw in the house style."""

    @functools.wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> PaperFigure:
        with _style():
            return draw(*args, **kwargs)

    return wrapper


def label(text: str, most: int = 22) -> str:
    """A user's name, short enough to fit, with a code point for what the fonts cannot draw."""
    drawable = (
        c if c.isascii() or ord(c) in _glyphs() else f"U+{ord(c):04X}" for c in one_line(text)
    )
    return shortened("".join(drawable), most)


def name_columns(axes: Any, names: Sequence[str]) -> float:
    """Label the bars at 0, 1, 2 and so on. Returns the height that the labels take, in inches."""
    labels = [label(name) for name in names]
    axes.set_xticks(range(len(labels)), labels, rotation=90)
    axes.set_xlim(-0.7, len(labels) - 0.3)
    return 0.052 * max(map(len, labels))


def logarithmic(axes: Any, which: str, low: float, high: float) -> None:
    """Plain numbers on a logarithmic axis: exponents would be set smaller than 8 pt."""
    axis = getattr(axes, f"{which}axis")
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    if high / low < 4:
        axis.set_major_locator(ticker.MaxNLocator(5))
    else:
        axis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high / low < 60 else (1,), numticks=8)
        )
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:.10g}"))
    axis.set_minor_locator(ticker.NullLocator())


@functools.cache
def _glyphs() -> set[int]:
    fonts = (font_manager.get_font(font_manager.findfont(name)) for name in _FONTS)
    return {code for font in fonts for code in font.get_charmap()}


def outlined(marker: str, colour: str) -> dict[str, Any]:
    """The style of a filled marker with a thin black edge."""
    edge = {"markeredgecolor": "black", "markeredgewidth": 0.4}
    return {"marker": marker, "markerfacecolor": colour, **edge}


def legend_above(figure: PaperFigure, width_in: float, columns: int, wide_columns: int = 6) -> None:
    """One legend for all panels. It has `wide_columns` in a figure as wide as the page."""
    entries = {
        name: h
        for axes in figure.axes
        for h, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    count = columns if width_in < 5 else wide_columns
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=count)
