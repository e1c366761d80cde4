// Fetching series for a chart. The sidecar pools and smooths them, because it has the real steps.

import { view } from "../address.js";
import { get } from "../api.js";

const POINTS = 600;

/**
 * A source's series, split `by` a label if one is given. Each also has what the reply says of them
 * all. An unsplit one is there even without points, since the reply may say why it has none.
 */
export async function fetchSeries(source, { from, to }, by, bucket) {
  const { run, role, metric, attempt, launch } = source;
  const pooling = bucket ? { bucket } : { points: POINTS };
  const smooth = view().smooth > 1 ? view().smooth : null;
  const query = { run, role: role.role, metric, attempt, launch, by, from, to, smooth };
  const { series, ...shared } = await get("series", { ...query, ...pooling });
  const found = series.length || by ? series : [{ labels: {}, points: [] }];
  return found.map((each) => ({ ...shared, ...each }));
}

/** How many steps apart a line's points are if they pool several, and otherwise 1. */
function bucketWidth({ points }) {
  if (points.every((point) => point.first_step === point.step)) return 1;
  const distances = points.slice(1).map((point, i) => point.first_step - points[i].first_step);
  // The widest tenth may span gaps.
  return distances.sort((a, b) => a - b)[Math.floor(0.9 * (distances.length - 1))] ?? 1;
}

/**
 * A line for each source. Pooling makes a line look calmer, so all are pooled as widely as the
 * longest needs: otherwise a short run would look noisier than a long one.
 */
export async function fetchLines(sources, window) {
  const fetchAll = (bucket) =>
    Promise.all(
      sources.map(async (source) => {
        const [series] = await fetchSeries(source, window, null, bucket);
        return { ...source, ...series };
      }),
    );
  const lines = await fetchAll();
  const isPooled = ({ points }) => points.some((point) => point.first_step !== point.step);
  if (lines.length < 2 || !lines.some(isPooled)) return lines;
  return fetchAll(Math.max(...lines.map(bucketWidth)));
}
