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
from partitioner.core.units import format_rate, format_seconds, format_share
from partitioner.reporting import charts, escapes, prose, report_tables
from partitioner.reporting.canvas import PaperFigure
from partitioner.reporting.change_chart import change_chart, widest_bound
from partitioner.reporting.compression import change_of, full_name
from partitioner.reporting.diagram import diagram, diagram_rows
from partitioner.reporting.folder import write_folder
from partitioner.reporting.latex import to_latex
from partitioner.reporting.letters import Letters
from partitioner.reporting.recipe import Recipe
from partitioner.reporting.study import Study
from partitioner.reporting.summaries import for_objective
from partitioner.reporting.table import Table, format_value
from partitioner.reporting.verifications import verification_table

RECIPE = "inputs.json"
_SPEEDUP_ROWS = 42
# With a calibration, a row has five marks and is twice as tall.
_CALIBRATED_SPEEDUP_ROWS = 18
# Under a taller figure of cuts, the key to its letters would not fit on the page.
_MOST_PANELS_WITH_A_KEY = 3
_NO_KEY = "Bars with the same letter are one plan. The tables of cuts give its codec and change."
_ERROR_BARS = "Error bars span the quartiles."
_VERIFIED_CODECS = (
    "A cut's name ends in its calibrated codecs, if it was run with any. The output difference is "
    "for one example, and is not the calibrated change."
)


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
        self.tables: dict[str, Table] = {}
        if recipe.is_calibrated:
            self.tables["best"] = report_tables.best_compressed(studies)
            self.tables["baselines"] = report_tables.baselines(studies)
        else:
            self.tables["best"] = report_tables.best_cuts(studies)
        self.methods = prose.methods(studies)
        self._captions: dict[str, str] = {}
        self._data: dict[str, list[Row]] = {}
        if len(studies) == 1:
            self._add_details(studies[0])
            self._add_changes("change", studies[0])
        else:
            for key, study in zip(self._keys, studies, strict=True):
                self.tables[f"sweep-{key}"] = report_tables.regions(study)
                self._add_changes(f"change-{key}", study)
        self._add_speedups()
        for number, result in enumerate(recipe.verifications):
            name = _numbered("verification", number)
            table = verification_table(result)
            caption = _joined(table.caption, *prose.unlike_the_rest(result, studies))
            if recipe.is_calibrated:
                caption = _joined(caption, *(f"Chosen: {c.name}." for c in result.cuts if c.chosen))
            terms = _VERIFIED_CODECS if recipe.is_calibrated else ""
            self.tables[name] = replace(table, caption=_joined(caption, terms))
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
        letters = Letters()
        figure = charts.cuts(study, letters)
        if study.case.calibration:
            caption = _joined(
                caption,
                "Each cut has its best allowed codec, whose time counts as transfer. A bar with no "
                "letter is uncompressed.",
                letters.key() if len(study.answers) <= _MOST_PANELS_WITH_A_KEY else _NO_KEY,
            )
        self._add("cuts", figure, caption, shown)
        self._data["every-cut"] = every

        table = self.tables["layers"] = report_tables.layers(study)
        sampled = any(key.endswith("_q1_s") for row in table.data for key in row)
        caption = f"{table.caption} {_ERROR_BARS}" if sampled else table.caption
        self._add("layers", charts.layers(study, table), caption, table.data)

        self.tables["sweep"] = report_tables.regions(study)
        caption = (
            f"{name}: predicted latency against the uplink. {report_tables.sweep_terms(study)}"
        )
        letters = Letters()
        figure = charts.bandwidth(study, letters)
        if study.case.calibration:
            caption = _joined(
                caption,
                "The best cut may be compressed. Each range that is wide enough has the letter of "
                "its best plan.",
                letters.key(),
            )
        self._add("bandwidth", figure, caption, report_tables.curve(study))

        rows = diagram_rows(study.graph, first.best)
        caption = (
            f"{name}: the best cut{for_objective(self._recipe.options)} over {first.link_name} is "
            f"{full_name(first.best)}. Heavy lines cross the link."
        )
        self._add("graph", diagram(rows, first.best, self._recipe.width_in), caption, rows)

        if study.fronts:
            table = self.tables["front"] = report_tables.front(study)
            self._add("front", charts.front(study), table.caption, table.rows())

    def _add_changes(self, prefix: str, study: Study) -> None:
        """Latency against change at each link, if the workload has a calibration."""
        budget = study.max_change
        if budget is None:
            return
        for link, (answer, plans) in enumerate(
            zip(study.answers, study.change_fronts, strict=True)
        ):
            name = f"{prefix}-{prose.slug(answer.link_name)}"
            table = self.tables[name] = report_tables.change_front(study, link)
            letters = Letters()
            figure = change_chart(answer, plans, budget, self._recipe.width_in, letters)
            said = [table.caption, "The steps give the least latency within each budget."]
            if any(change_of(plan).bound > widest_bound(budget) for plan in plans):
                said.append(f"Bounds over {format_share(widest_bound(budget))} are left out.")
            self._add(name, figure, _joined(*said, letters.key()), table.rows())

    def _add_speedups(self) -> None:
        objective = self._recipe.options.objective
        caption = f"Predicted gain in {objective} of the best cut over three others."
        most = _SPEEDUP_ROWS
        if self._recipe.is_calibrated:
            caption = (
                f"Predicted gain in {objective} of the best cut and codec over five others. Two of "
                "those run all on the server. The best single-tensor cut may be compressed too."
            )
            most = _CALIBRATED_SPEEDUP_ROWS
        answers = [answer for study in self._studies for answer in study.answers]
        baselines = self._studies[0].baseline_names
        for number, start in enumerate(range(0, len(answers), most)):
            shown = slice(start, start + most)
            figure = charts.speedups(answers[shown], baselines, objective, self._recipe.width_in)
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
                "stops": [_stop(plan, self._recipe) for plan in study.curve],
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


def _stop(plan: Plan, recipe: Recipe) -> dict[str, Any]:
    """One position of the slider, ready to be shown. The page computes nothing."""
    parts_s = {"device": plan.device_s, "transfer": plan.transfer_s}
    if "edge" in plan.sources:
        parts_s["edge"] = plan.edge_s
    parts_s["server"] = plan.server_s
    text = {
        "uplink": format_rate(plan.link.uplink_bps),
        "cut": full_name(plan),
        "total": format_seconds(plan.total_s),
        "parts": ", ".join(f"{part} {format_seconds(s)}" for part, s in parts_s.items()),
    }
    if recipe.is_calibrated:
        text["against"] = _against(plan)
    return {
        "uplink_bps": plan.link.uplink_bps,
        "total_s": plan.total_s,
        "text": text,
        "times": list(parts_s.items()),
        "stages": [(stage.machine, len(stage.nodes)) for stage in plan.stages],
    }


def _against(plan: Plan) -> str:
    """The two strongest baselines, under the slider."""
    if not plan.calibrated_on:
        return "This workload has no calibration."
    others = plan.baselines
    said = f"Best uncompressed cut: {format_value(others.uncompressed_s, 'seconds')}."
    if others.compressed_input_s is not None:
        remark = " (not allowed)" if others.compressed_input_forbidden else ""
        said += (
            f" All on the server, with the input as {others.compressed_input_codec}: "
            f"{format_seconds(others.compressed_input_s)}{remark}."
        )
    return said


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _numbered(name: str, number: int) -> str:
    return f"{name}-{number + 1}" if number else name
