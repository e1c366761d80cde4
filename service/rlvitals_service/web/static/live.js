// Server-sent events, which tell the page what to fetch again.

const RETRY_MILLISECONDS = 1000;

/** `onConnection(true)` comes on every connection, as events may have been missed before it. */
export function listen({ onSteps, onAlerts, onConnection }) {
  let source, retry;

  function open() {
    clearTimeout(retry);
    source?.close();
    // A browser has six connections to a host for all its tabs, so a hidden tab gives up its own.
    if (document.hidden) return;
    source = new EventSource("v1/events");
    for (const kind of ["steps", "rollouts"]) {
      source.addEventListener(kind, (event) => onSteps(JSON.parse(event.data)));
    }
    source.addEventListener("alerts", onAlerts);
    source.onopen = () => onConnection(true);
    source.onerror = () => {
      // The browser would give up for good after a proxy's 502.
      source.close();
      retry = setTimeout(open, RETRY_MILLISECONDS);
      onConnection(false);
    };
  }

  document.addEventListener("visibilitychange", open);
  open();
}
