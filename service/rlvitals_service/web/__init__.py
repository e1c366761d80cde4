"""The live page: static files, and Plotly from its own wheel, so that it works offline."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_STATIC = Path(__file__).parent / "static"


def install(app: FastAPI) -> None:
    spec = find_spec("plotly")  # Importing it would cost time and memory for one file.
    assert spec and spec.origin
    plotly = Path(spec.origin).parent / "package_data" / "plotly.min.js"

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    @app.get("/static/plotly.min.js", include_in_schema=False)
    def plotly_script() -> FileResponse:
        return FileResponse(plotly)

    app.mount("/static", StaticFiles(directory=_STATIC))
