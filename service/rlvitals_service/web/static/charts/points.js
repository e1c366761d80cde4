// The shapes that the points of a series are drawn as.

export const firstStep = (point) => point.first_step ?? point.step;
export const middle = (point) => (firstStep(point) + point.step) / 2;
export const coversSeveralSteps = (point) => firstStep(point) !== point.step;

/** A standard deviation either side of the mean, within what was observed. */
export function spread({ mean, variance, min, max }) {
  if (mean == null || variance == null) return [null, null];
  const deviation = Math.sqrt(variance);
  return [
    Math.max(mean - deviation, min ?? -Infinity),
    Math.min(mean + deviation, max ?? Infinity),
  ];
}

/** The outline of a band, with one closed shape for each stretch in which it is defined. */
export function outline(xs, bounds) {
  const stretches = [[]];
  bounds.forEach(([low, high], index) => {
    if (low == null || high == null) stretches.push([]);
    else stretches.at(-1).push([xs[index], low, high]);
  });
  const corners = stretches
    .filter((stretch) => stretch.length)
    .flatMap((stretch) => [
      ...stretch.map(([x, , high]) => [x, high]),
      ...stretch.map(([x, low]) => [x, low]).reverse(),
      [null, null],
    ]);
  return { x: corners.map(([x]) => x), y: corners.map(([, y]) => y) };
}

export function nearest(points, step) {
  const distance = (point) => Math.max(firstStep(point) - step, step - point.step, 0);
  return points.reduce(
    (best, point) => (distance(point) < distance(best) ? point : best),
    points[0],
  );
}
