// Quantities as people read them.

const NOTHING = "–";
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const compact = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 12});
const formats = [];

/** With `digits` significant digits, and all those before the point. */
export function number(value, digits = 4) {
  if (value === null || value === undefined) return NOTHING;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const decimals = size ? Math.min(Math.max(digits - 1 - Math.floor(Math.log10(size)), 0), 20) : 0;
  formats[decimals] ??= new Intl.NumberFormat("en", {maximumFractionDigits: decimals});
  return formats[decimals].format(value || 0);
}

/** A round number on an axis, with every digit that sets it apart from its neighbours. */
export const tick = (value) => Math.abs(value) >= 1e5 && Math.abs(value) < 1e15 ? compact.format(value) : number(value, 12);

/** In its two largest units, as in "25 d 20 h". */
export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NOTHING;
  if (seconds < 59.5) return `${number(seconds, 2)} s`;
  const whole = Math.round(seconds);
  const place = UNITS.findIndex(([, size]) => whole >= size);
  const [[large, largeSize], [small, smallSize]] = UNITS.slice(place);
  const rest = Math.floor(whole % largeSize / smallSize);
  return `${Math.floor(whole / largeSize)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const firstLine = (text) => text.split("\n")[0];
export const setting = (value) => typeof value === "string" ? value : JSON.stringify(value);

const clock = new Intl.DateTimeFormat("en-GB", {month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit"});
export const moment = (seconds) => clock.format(1000 * seconds);
