// Keeps a page up to date, and says so plainly whenever it is not.

import { now, sleep } from "./api.js";
import { notice, region } from "./dom.js";
import { when } from "./time.js";

const [LEAST_MS, RETRY_MS, SLOW_MS] = [400, 2_000, 15_000];

const warning = (trouble, readAt) =>
  trouble &&
  notice(
    "failed",
    trouble,
    readAt ? [" What you see is from ", when(readAt), ", and may be out of date."] : "",
    " Trying again…",
  );

/**
 * Calls `read` now, after each `everyMs`, and when asked. No two calls overlap, and a pause of
 * twice its time follows a slow one. A tab out of view does not read.
 */
export function keepFresh(read, { everyMs, signal, onStale = () => {} }) {
  const sign = region(".stale", warning);
  let [readAt, wake, asked] = [null, () => {}, []];

  function stale(trouble) {
    sign.update(trouble, readAt);
    onStale(Boolean(trouble));
  }

  async function once() {
    const began = now();
    const slow = setTimeout(() => readAt && stale("Perdure's API is slow to answer."), SLOW_MS);
    try {
      await read();
      readAt = began;
      stale(null);
      return true;
    } catch (error) {
      if (!signal.aborted) stale(error.message);
      return false;
    } finally {
      clearTimeout(slow);
    }
  }

  async function loop() {
    while (!signal.aborted) {
      const [began, waiting] = [performance.now(), asked.splice(0)];
      const worked = (document.hidden && !waiting.length) || (await once());
      for (const tell of waiting) tell(worked);
      await sleep(Math.min(Math.max(LEAST_MS, 2 * (performance.now() - began)), everyMs));
      if (!asked.length)
        await Promise.race([new Promise((r) => (wake = r)), sleep(worked ? everyMs : RETRY_MS)]);
    }
  }

  /** Resolves once a read that began after this call has ended, with whether that worked. */
  const again = () => new Promise((tell) => (asked.push(tell), wake()));

  function onShown() {
    if (document.hidden) return;
    if (readAt && now() - readAt > everyMs + SLOW_MS) stale("This tab was out of view.");
    again();
  }

  document.addEventListener("visibilitychange", onShown, { signal });
  const first = again();
  loop();
  return { element: sign.element, first, again };
}
