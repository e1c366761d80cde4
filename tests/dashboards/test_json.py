"""The committed dashboards: current, well-formed, and of the types that Grafana declares."""

import json
import subprocess

import pytest

from rlvitals.catalog import METRICS
from tests.support.grafana import FILES, boards
from tests.support.needs import ROOT, missing, program

MODULES = ROOT / ".node/node_modules"
PLUGINS = {"timeseries": "TimeSeries", "stat": "Stat", "table": "Table"}
PRELUDE = """
import type * as schema from "@grafana/schema";
// A type as JSON holds it: enums are strings, and any field may be left out.
type J<T> = unknown extends T ? T : T extends string ? `${T}`
  : T extends (infer U)[] ? J<U>[] : T extends object ? {[K in keyof T]?: J<T[K]>} : T;
type Board = Omit<schema.Dashboard, "annotations"> & {annotations: {list: Mark[]}};
// The Prometheus data source reads these beside the common fields.
type Mark = Omit<schema.AnnotationQuery, "target"> & {target: schema.AnnotationTarget}
  & Record<"expr" | "step" | "titleFormat" | "textFormat" | "tagKeys", string>;
type timeseriesCustom = timeseries.FieldConfig;
type tableCustom = schema.TableFieldOptions;
""" + "".join(
    f'import type * as {kind} from "@grafana/schema/dist/esm/raw/composable/{kind}'
    f'/panelcfg/x/{name}PanelCfg_types.gen";\n'
    for kind, name in PLUGINS.items()
)


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_files_are_the_generators():
    pytest.importorskip("grafana_foundation_sdk", reason="the SDK needs Python 3.11")
    from dashboards.generate import render

    committed = {path.name: path.read_text(encoding="utf-8") for path in FILES}
    assert committed == render(), "Run: python -m dashboards.generate"


def test_every_metric_is_charted_with_its_meaning():
    charts = {p["title"]: p for p in boards()["run"]["panels"] if p["type"] == "timeseries"}
    for name, metric in METRICS.items():
        assert metric.meaning in charts[name]["description"]
        unit = charts[name]["fieldConfig"]["defaults"]["unit"]
        assert (unit == "percentunit") == metric.fraction


@pytest.mark.parametrize("name", boards())
def test_panels_are_described_and_do_not_overlap(name):
    panels = boards()[name]["panels"]
    assert all(panel["description"] for panel in panels if panel["type"] != "row")
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        (x, y)
        for box in (panel["gridPos"] for panel in panels)
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) == 23


def typescript(board):
    typed = []
    for panel in board.pop("panels"):
        kind = panel["type"]
        typed.append(("schema.RowPanel" if kind == "row" else "schema.Panel", panel))
        if "options" in panel:
            typed.append((f"{kind}.Options", panel["options"]))
        if custom := panel.get("fieldConfig", {}).get("defaults", {}).get("custom"):
            typed.append((f"{kind}Custom", custom))
    typed.append(("Board", board))
    lines = (f"const v{n}: J<{kind}> = {json.dumps(v)};" for n, (kind, v) in enumerate(typed))
    return PRELUDE + "\n".join(lines)


def test_the_dashboards_have_grafanas_types_and_planted_faults_do_not(tmp_path):
    if not MODULES.exists():
        missing("needs @grafana/schema and typescript in .node: see the npm line of .ci/run")
    (tmp_path / "node_modules").symlink_to(MODULES)
    text = json.dumps(boards()["run"])
    faults = {
        "key": ('"gridPos"', '"gridPosition"'),
        "enum": ('"placement": "bottom"', '"placement": "under"'),
        "custom": ('"spanNulls": true', '"spanNulls": "yes"'),
        "variable": ('"type": "textbox"', '"type": "text"'),
        "annotation": ('"iconColor"', '"iconColour"'),
    }
    planted = {name: json.loads(text.replace(*change, 1)) for name, change in faults.items()}
    for name, board in (boards() | planted).items():
        (tmp_path / f"{name}.ts").write_text(typescript(board))
    command = [program("node"), MODULES / "typescript/bin/tsc", "--strict", "--noEmit"]
    command += ["--skipLibCheck", "--module", "preserve", "--target", "es2022"]
    command += [path.name for path in tmp_path.glob("*.ts")]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    faulty = {line.split(".ts(")[0] for line in report.splitlines() if "error TS" in line}
    assert faulty == set(faults), report
