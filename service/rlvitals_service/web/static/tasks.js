// Keeping the page's work in proportion to what is on screen.

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Resolves once what is in the document now has reached the screen. */
export const painted = () => new Promise(requestAnimationFrame).then(() => sleep(0));

/** Run `task` one at a time. Calls meanwhile become one more run, after `rest` milliseconds. */
export function coalesced(task, rest = 0) {
  let [running, again] = [false, false];
  return async () => {
    again = true;
    if (running) return;
    running = true;
    try {
      while (again) {
        again = false;
        await task();
        await sleep(rest);
      }
    } finally {
      running = false;
    }
  };
}

/** A function that asks for `task`, which waits until `element` is near the screen. */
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
