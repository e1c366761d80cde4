"""Read one slice of a series from a real sidecar."""


def slice_points(sidecar, run, metric, **label):
    """The points that have a value, of the slice with this one label."""
    (name,) = label
    series = sidecar.get("/v1/series", run=run, metric=metric, by=name)["series"]
    found = [each["points"] for each in series if each["labels"] == label]
    return [point for points in found for point in points if point["count"]]
