// The stream of events that says what to fetch again.

const RETRY_MILLISECONDS = 1000;

/** `connected(true)` comes on every connection, as events may have been missed before it. */
export function listen({ steps, alerts, connected }) {
  let source, retry;

  function open() {
    clearTimeout(retry);
    source?.close();
    // A browser has six connections to a host for all its tabs, so a hidden tab gives up its own.
    if (document.hidden) return;
    source = new EventSource("v1/events");
    source.addEventListener("steps", (event) => steps(JSON.parse(event.data)));
    source.addEventListener("alerts", alerts);
    source.onopen = () => connected(true);
    source.onerror = () => {
      // The browser would give up for good after a proxy's 502.
      source.close();
      retry = setTimeout(open, RETRY_MILLISECONDS);
      connected(false);
    };
  }

  document.addEventListener("visibilitychange", open);
  open();
}
