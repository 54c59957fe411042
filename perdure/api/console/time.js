// Writes a moment as the time until it, or since it. That is never rounded up.

import { now } from "./api.js";
import { count, h } from "./dom.js";

const [MINUTE, HOUR, DAY] = [60, 3_600, 86_400];

function length(seconds) {
  const whole = (unit, size) => count(Math.floor(seconds / size), unit);
  if (seconds < 2 * HOUR) return whole("minute", MINUTE);
  return seconds < 3 * DAY ? whole("hour", HOUR) : whole("day", DAY);
}

function relative(moment) {
  const seconds = (new Date(moment) - now()) / 1000;
  if (Math.abs(seconds) < MINUTE) return seconds > 2 ? "in under a minute" : "just now";
  return seconds > 0 ? `in ${length(seconds)}` : `${length(-seconds)} ago`;
}

export function when(moment) {
  const date = new Date(moment);
  const title = date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
  return h("time.ago", { datetime: date.toISOString(), title }, relative(date));
}

setInterval(() => {
  for (const time of document.querySelectorAll("time.ago"))
    time.textContent = relative(time.dateTime);
}, 15_000);
