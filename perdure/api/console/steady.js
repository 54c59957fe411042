// Keeps a click from landing on a button that has only just come under the pointer.

const HOLD_MS = 1_000;
const [timers, places] = [new WeakMap(), new Map()];

/** For a moment, the buttons in it take no click. The keyboard still works. */
export function holdClicks(element) {
  clearTimeout(timers.get(element));
  element.classList.add("moved");
  timers.set(
    element,
    setTimeout(() => element.classList.remove("moved"), HOLD_MS),
  );
}

// It is told after a layout and before that is painted, so no click can come between the two.
const observer = new ResizeObserver(() => {
  for (const [element, was] of places) {
    if (element.isConnected) {
      const top = element.getBoundingClientRect().top + scrollY;
      if (was !== null && Math.abs(top - was) > 4) holdClicks(element);
      places.set(element, top);
    } else if (was !== null) {
      places.delete(element);
      observer.unobserve(element);
    }
  }
});
observer.observe(document.body);

/** Holds its clicks whenever something above it grows or shrinks. */
export function steady(element) {
  places.set(element, null);
  observer.observe(element);
}
