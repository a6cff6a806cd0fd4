"""The panels as Grafana's JSON."""

import json
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

from stoker_dashboards.panels import DASHBOARDS, Panel

_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")


def dashboards() -> dict[str, dict[str, Any]]:
    encode = JSONEncoder().encode
    return {name: json.loads(encode(_dashboard(name).build())) for name in DASHBOARDS}


def _dashboard(name: str) -> dashboard.Dashboard:
    title, panels = DASHBOARDS[name]
    siblings = dashboard.DashboardLink("Stoker").type(models.DashboardLinkType.DASHBOARDS)
    board = (
        dashboard.Dashboard(f"Stoker / {title}")
        .uid(f"stoker-{name}")
        .tags(["stoker"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings.tags(["stoker"]).include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("namespace", "stoker_registry_up"))
        .with_variable(_variable("model", 'stoker_replicas_serving{namespace=~"$namespace"}'))
    )
    for number, panel in enumerate(panels, 1):
        board.with_panel(_panel(panel).id(number))
    return board


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
        .multi(True)
        .include_all(True)
        .all_value(".*")  # also matches outside Kubernetes, where there is no namespace
    )


def _panel(panel: Panel) -> stat.Panel | timeseries.Panel:
    made = _stat() if panel.form == "stat" else _graph(panel.form == "stack")
    made.title(panel.title).description(panel.description).unit(panel.unit).datasource(_SOURCE)
    for letter, (legend, expression) in zip("ABCDEF", panel.queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter)
        made.with_target(query.instant() if panel.form == "stat" else query.range())
    return made


def _stat() -> stat.Panel:
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    plain = stat.Panel().color_mode(kinds.BigValueColorMode.NONE)
    return plain.span(6).height(4).reduce_options(last).no_value("unknown")


def _graph(is_stacked: bool) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    graph = timeseries.Panel().span(12).height(8).min(0).legend(legend)
    graph.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    if is_stacked:
        graph.fill_opacity(60).stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
    return graph
