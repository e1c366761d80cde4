// Scheduling: merge repeated requests for work, and put off work that is not on screen.

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Resolves once what is in the document now has reached the screen. */
export const painted = () => new Promise(requestAnimationFrame).then(() => sleep(0));

/** Wrap `task` so that runs never overlap. Calls during a run are merged into one more run. */
export function coalesced(task, gapMilliseconds = 0) {
  let [running, again] = [false, false];
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await task();
        await sleep(gapMilliseconds);
      }
    } finally {
      running = false;
    }
  };
}

/** Run `task` when `element` first nears the screen. Returns a function that asks for a rerun. */
export function whenVisible(element, task) {
  let [visible, stale] = [false, true];
  const run = coalesced(async () => {
    if (!visible || !stale) return;
    stale = false;
    await task();
  });
  const watch = (entries) => {
    visible = entries.at(-1).isIntersecting;
    run();
  };
  new IntersectionObserver(watch, { rootMargin: "100px" }).observe(element);
  return () => {
    stale = true;
    run();
  };
}
