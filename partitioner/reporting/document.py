"""A report: its figures, tables and text, and the files that they become."""

import base64
import html
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jinja2

from partitioner.core.files import PathLike
from partitioner.core.plan import Plan
from partitioner.core.spreadsheets import to_csv
from partitioner.core.tabular import Row
from partitioner.core.units import format_rate, format_seconds
from partitioner.reporting import charts, escapes, prose, report_tables
from partitioner.reporting.canvas import PaperFigure
from partitioner.reporting.diagram import diagram, diagram_rows
from partitioner.reporting.folder import write_folder
from partitioner.reporting.latex import to_latex
from partitioner.reporting.recipe import Recipe
from partitioner.reporting.study import Study
from partitioner.reporting.summaries import for_objective, verification_table
from partitioner.reporting.table import Table

RECIPE = "inputs.json"
_SPEEDUP_ROWS = 42
_ERROR_BARS = "Error bars span the quartiles."


class Report:
    """`figures` and `tables` are dicts by name, and `methods` is text. `save` writes them as they
    then are, so a figure can be restyled first."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        studies = [Study(case, recipe) for case in recipe.cases]
        self._studies = studies
        slugs = [prose.slug(case.name) for case in recipe.cases]
        self._keys = [
            f"{key}-{k + 1}" if slugs.count(key) > 1 else key for k, key in enumerate(slugs)
        ]
        self.figures: dict[str, PaperFigure] = {}
        self.tables: dict[str, Table] = {"best": report_tables.best_cuts(studies)}
        self.methods = prose.methods(studies)
        self._captions: dict[str, str] = {}
        self._data: dict[str, list[Row]] = {}
        if len(studies) == 1:
            self._add_details(studies[0])
        else:
            for key, study in zip(self._keys, studies, strict=True):
                self.tables[f"sweep-{key}"] = report_tables.regions(study)
        self._add_speedups()
        for number, result in enumerate(recipe.verifications):
            name = _numbered("verification", number)
            table = verification_table(result)
            caption = " ".join([table.caption, *prose.unlike_the_rest(result, studies)])
            self.tables[name] = replace(table, caption=caption)
            figure = charts.verification(result, recipe.width_in)
            self._add(name, figure, f"{caption} {_ERROR_BARS}", table.rows())

    def __repr__(self) -> str:
        return (
            f"<Report with the figures {', '.join(self.figures)} and the tables "
            f"{', '.join(self.tables)}>"
        )

    def _add(self, name: str, figure: PaperFigure, caption: str, rows: list[Row]) -> None:
        keys = dict.fromkeys(key for row in rows for key in row)
        self.figures[name] = figure
        self._captions[name] = caption
        self._data[name] = [keys | row for row in rows]

    def _add_details(self, study: Study) -> None:
        name = study.case.name
        provenance = report_tables.provenance(study)
        first = study.answers[0]
        shown = []
        every = []
        for k, answer in enumerate(study.answers):
            link = {"link": answer.link_name}
            table = report_tables.cuts(study, k)
            self.tables[f"cuts-{prose.slug(answer.link_name)}"] = table
            shown += [link | row for row in table.data]
            every += [link | row for row in report_tables.cuts(study, k, every=True).data]
        caption = (
            f"{name}: predicted latency at {report_tables.cut_scope(study)}. Transfer includes "
            f"round trips and packing. {provenance}"
        )
        self._add("cuts", charts.cuts(study), caption, shown)
        self._data["every-cut"] = every

        table = self.tables["layers"] = report_tables.layers(study)
        sampled = any(key.endswith("_q1_s") for row in table.data for key in row)
        caption = f"{table.caption} {_ERROR_BARS}" if sampled else table.caption
        self._add("layers", charts.layers(study, table), caption, table.data)

        self.tables["sweep"] = report_tables.regions(study)
        caption = (
            f"{name}: predicted latency against the uplink. {report_tables.sweep_terms(study)}"
        )
        self._add("bandwidth", charts.bandwidth(study), caption, report_tables.curve(study))

        rows = diagram_rows(study.graph, first.best)
        caption = (
            f"{name}: the best cut{for_objective(self._recipe.options)} over {first.link_name} is "
            f"{first.best.cut}. Heavy lines cross the link."
        )
        self._add("graph", diagram(rows, first.best, self._recipe.width_in), caption, rows)

        if study.fronts:
            table = self.tables["front"] = report_tables.front(study)
            self._add("front", charts.front(study), table.caption, table.rows())

    def _add_speedups(self) -> None:
        objective = self._recipe.options.objective
        caption = f"Predicted gain in {objective} of the best cut over three others."
        answers = [answer for study in self._studies for answer in study.answers]
        for number, start in enumerate(range(0, len(answers), _SPEEDUP_ROWS)):
            shown = slice(start, start + _SPEEDUP_ROWS)
            figure = charts.speedups(answers[shown], objective, self._recipe.width_in)
            self._add(
                _numbered("speedups", number), figure, caption, self.tables["best"].data[shown]
            )

    def files(self) -> dict[str, bytes]:
        """Every file of the report, by its path within the folder."""
        recipe = self._recipe
        rendered = {n: f.render_both() for n, f in self.figures.items()}
        files = {f"figures/{n}.{kind}": both[kind] for n, both in rendered.items() for kind in both}
        pictures = {name: both["png"] for name, both in rendered.items()}
        texts = {f"data/{name}.csv": to_csv(rows) for name, rows in self._data.items()}
        for name, table in self.tables.items():
            texts[f"tables/{name}.tex"] = to_latex(
                table, f"tab:{name}", wide=recipe.width == "double"
            )
            texts[f"tables/{name}.md"] = table.to_markdown()
            texts[f"tables/{name}.csv"] = table.to_csv()
        texts["methods.tex"] = (
            f"{{\\emergencystretch=3em\n{escapes.latex_breakable(self.methods)}\\par}}\n"
        )
        texts["methods.md"] = escapes.markdown(self.methods) + "\n"
        texts["macros.tex"] = prose.macros(self._studies, self._keys)
        texts["index.html"] = self._page(pictures)
        versions = {
            name: version(name) for name in ("split-partitioner", "matplotlib", "numpy", "scipy")
        }
        for name in ("report.tex", "remake.sh"):
            texts[name] = self._fill(name, versions=versions)
        files |= {name: text.encode() for name, text in texts.items()}
        return files | {RECIPE: recipe.to_json()}

    def save(self, folder: PathLike) -> None:
        """Write the report. Files that no report wrote are never overwritten."""
        write_folder(folder, self.files())

    def _repr_html_(self) -> str:
        page = html.escape(
            self._page({n: f.render("png", dpi=150) for n, f in self.figures.items()})
        )
        return f'<iframe srcdoc="{page}" style="width:100%;height:40em;border:0"></iframe>'

    def _page(self, pictures: dict[str, bytes]) -> str:
        uplink_bps = self._recipe.links[0].uplink_bps
        sliders = [
            {
                "name": study.case.name,
                "terms": report_tables.sweep_terms(study),
                "start": sum(plan.link.uplink_bps < uplink_bps for plan in study.curve),
                "stops": [_stop(plan) for plan in study.curve],
            }
            for study in self._studies
        ]
        aim = for_objective(self._recipe.options)
        encoded = {name: base64.b64encode(content).decode() for name, content in pictures.items()}
        return self._fill("index.html", pictures=encoded, sliders=sliders, aim=aim)

    def _fill(self, template: str, **values: Any) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=template.endswith(".html"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters["latex"] = escapes.latex_breakable
        cases = self._recipe.cases
        title = cases[0].name if len(cases) == 1 else f"{len(cases)} workloads"
        shared = {
            "recipe": self._recipe,
            "captions": self._captions,
            "tables": self.tables,
            "methods": self.methods,
        }
        return environment.get_template(template).render(title=title, **shared, **values)


def _stop(plan: Plan) -> dict[str, Any]:
    """One position of the slider, ready to be shown. The page computes nothing."""
    parts_s = {"device": plan.device_s, "transfer": plan.transfer_s}
    if "edge" in plan.sources:
        parts_s["edge"] = plan.edge_s
    parts_s["server"] = plan.server_s
    return {
        "uplink_bps": plan.link.uplink_bps,
        "total_s": plan.total_s,
        "text": {
            "uplink": format_rate(plan.link.uplink_bps),
            "cut": plan.cut,
            "total": format_seconds(plan.total_s),
            "parts": ", ".join(f"{part} {format_seconds(s)}" for part, s in parts_s.items()),
        },
        "times": list(parts_s.items()),
        "stages": [(stage.machine, len(stage.nodes)) for stage in plan.stages],
    }


def _numbered(name: str, number: int) -> str:
    return f"{name}-{number + 1}" if number else name
