// The kinds of value that a person types: how each is read from text, and said back in words.

import { count } from "./dom.js";
import { exact, inOneUnit, Unreadable } from "./schema-json.js";

const NUMBER = /^([-+]?)(\d*)(?:\.(\d*))?(e[-+]?\d{1,4})?$/i;
const CLOCK = /^(\d\d?):(\d\d)(?::(\d\d)(\.\d+)?)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?$/i;
const UUID =
  /^(?:urn:uuid:)?([\da-f]{8})-?([\da-f]{4})-?([\da-f]{4})-?([\da-f]{4})-?([\da-f]{12})$/i;
const SECONDS = { Y: 31_536_000, N: 2_592_000, W: 604_800, D: 86_400, H: 3_600, M: 60, S: 1 };
const AMOUNT = "(\\d+(?:\\.\\d+)?)";
const amounts = (units) => [...units].map((unit) => `(?:${AMOUNT}${unit})?`).join("");
const ISO_DURATION = new RegExp(`^[-+]?P(?=.)${amounts("YMWD")}(?:T(?=.)${amounts("HMS")})?$`);
const SPOKEN_PART =
  /(\d+(?:\.\d+)?) *(w(?:eeks?)?|d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])(?:, | *)/gi;
const PYTHON_DURATION = /^(?:(-?\d+) days?, )?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)$/;
const TOO_FINE = "Use at most six digits after the seconds.";
const LONG_DATE = new Intl.DateTimeFormat("en-GB", { dateStyle: "full", timeZone: "UTC" });

function refuse(message) {
  throw new Unreadable(message);
}

/** The number as JSON writes it, with all the digits after its point. */
function literal(text, example) {
  if (/^[-+]?[\d.]*,[\d.,]*$/.test(text))
    refuse("A comma is ambiguous. Use a point for decimals, and nothing between thousands.");
  const [, sign, whole, fraction, exponent = ""] = NUMBER.exec(text) ?? [];
  if (!whole && !fraction) refuse(`Enter ${example}.`);
  const digits = whole.replace(/^0+/, "") || "0";
  return `${sign === "-" ? "-" : ""}${digits}${fraction ? `.${fraction}` : ""}${exponent}`;
}

const decimal = (text) => literal(text, "a number, such as 12.50");

function integer(text) {
  const example = "a whole number, such as 1200";
  const digits = literal(text, example);
  if (!/^-?\d+$/.test(digits)) refuse(`Enter ${example}.`);
  return exact(digits === "-0" ? "0" : digits);
}

function float(text) {
  const digits = decimal(text);
  if (!Number.isFinite(Number(digits))) refuse("This is too large for a float.");
  const [typed, held] = inOneUnit(digits, Number(digits));
  if (typed && !Number(digits)) refuse("This is too small for a float.");
  return exact(typed === held ? String(Number(digits)) : digits);
}

function date(text) {
  if (!/^\d{4}-\d\d-\d\d$/.test(text)) refuse("Enter a date, such as 2030-01-31.");
  const day = new Date(text);
  if (Number.isNaN(+day) || !day.toISOString().startsWith(text) || text < "0001")
    refuse("There is no such day.");
  return text;
}

function time(text) {
  const [, hour, minute, second = "00", fraction = "", zone = ""] = CLOCK.exec(text) ?? [];
  if (!hour) refuse("Enter a time, such as 14:30 or 14:30:00+02:00.");
  if (hour > 23 || minute > 59 || second > 59) refuse("There is no such time of day.");
  if (fraction.length > 7) refuse(TOO_FINE);
  const [, hours, minutes = "00"] = /^([-+]\d\d):?(\d\d)?$/.exec(zone) ?? [];
  if (Math.abs(hours) > 23 || minutes > 59) refuse("There is no such time zone.");
  const offset = hours ? `${hours}:${minutes}` : zone && "Z";
  return `${hour.padStart(2, "0")}:${minute}:${second}${fraction}${offset}`;
}

function dateTime(text) {
  const [, day, clock] = /^(\d{4}-\d\d-\d\d)[T ](.+)$/i.exec(text) ?? [];
  if (!day) refuse("Enter a date and a time, such as 2030-01-31 14:30Z.");
  return `${date(day)}T${time(clock)}`;
}

export const zoneOf = (text) => /(?:Z|[-+]\d\d:\d\d)$/.exec(text)?.[0];

function zoneInWords(text) {
  const zone = zoneOf(text);
  return zone ? `UTC${zone.replace("Z", "")}` : "no time zone";
}

function microsIn(amount, unit) {
  const [whole, fraction = ""] = amount.split(".");
  const micros = BigInt(whole + fraction) * BigInt(SECONDS[unit]) * 1_000_000n;
  const scale = 10n ** BigInt(fraction.length);
  return micros % scale ? refuse(TOO_FINE) : micros / scale;
}

/** A duration in microseconds: from ISO 8601, from words, or from how Python prints one. */
export function micros(text) {
  const sum = (parts) =>
    parts.reduce((total, [amount, unit]) => total + microsIn(amount ?? "0", unit), 0n);
  const by = (units, found) => [...units].map((unit, n) => [found[n + 1], unit]);
  const printed = PYTHON_DURATION.exec(text);
  if (printed) return sum(by("DHMS", printed));
  const sign = text.startsWith("-") ? -1n : 1n;
  const iso = ISO_DURATION.exec(text);
  if (iso) return sign * sum(by("YNWDHMS", iso));
  const words = [...text.matchAll(SPOKEN_PART)];
  if (!words.length || text.replace(/^-/, "").replace(SPOKEN_PART, ""))
    refuse("Enter a duration, such as 90s, 1d 2h 30m or PT45M.");
  return sign * sum(words.map(([, amount, unit]) => [amount, unit[0].toUpperCase()]));
}

/** The sign, then the days, hours, minutes and seconds, each empty if it is zero. */
function spans(text) {
  const signed = micros(text);
  const total = signed < 0n ? -signed : signed;
  const whole = total / 1_000_000n;
  const fraction = `.${String(total % 1_000_000n).padStart(6, "0")}`.replace(/\.?0*$/, "");
  const parts = [whole / 86_400n, (whole / 3_600n) % 24n, (whole / 60n) % 60n];
  const texts = [...parts.map(String), `${whole % 60n}${fraction}`];
  return [signed < 0n ? "-" : "", ...texts.map((part) => (part === "0" ? "" : part))];
}

function duration(text) {
  const [sign, days, ...rest] = spans(text);
  const clock = rest.map((amount, n) => amount && amount + "HMS"[n]).join("");
  return days || clock ? `${sign}P${days && `${days}D`}${clock && `T${clock}`}` : "PT0S";
}

export function durationInWords(text) {
  const [sign, days, hours, minutes, seconds] = spans(text);
  const words = [
    days && count(Number(days), "day"),
    hours && count(Number(hours), "hour"),
    minutes && count(Number(minutes), "minute"),
    seconds && `${seconds} second${seconds === "1" ? "" : "s"}`,
  ];
  return `${sign && "minus "}${words.filter(Boolean).join(" ") || "0 seconds"}`;
}

function uuid(text) {
  const groups = UUID.exec(text) ?? refuse("Enter a UUID: 32 hexadecimal digits, as 8-4-4-4-12.");
  return groups.slice(1).join("-").toLowerCase();
}

/** By kind: `read` gives the value or throws Unreadable, and `inWords` says a read value back. */
export const TYPED = {
  integer: { noun: "a whole number", read: integer },
  float: { noun: "a number", read: float },
  number: { noun: "a number", read: (text) => exact(decimal(text)) },
  decimal: { noun: "a decimal number", read: decimal },
  uuid: { noun: "a UUID", read: uuid },
  date: { noun: "a date", read: date, example: "YYYY-MM-DD" },
  time: {
    noun: "a time",
    read: time,
    example: "hh:mm",
    inWords: (text) => `${text.replace(/[-+Z].*/, "")}, ${zoneInWords(text)}`,
  },
  "date-time": {
    noun: "a date and a time",
    read: dateTime,
    example: "YYYY-MM-DD hh:mm, then Z or +hh:mm",
    inWords: (text) =>
      `${LONG_DATE.format(new Date(text.slice(0, 10)))}, ${TYPED.time.inWords(text.slice(11))}`,
  },
  duration: { noun: "a duration", read: duration, example: "1d 2h 30m", inWords: durationInWords },
};

/** Gives `{ value }`, or `{ problem }` if the reading is refused. */
export function attempt(read, ...given) {
  try {
    return { value: read(...given) };
  } catch (error) {
    if (error instanceof Unreadable) return { problem: error.message };
    throw error;
  }
}
