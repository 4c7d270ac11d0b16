// Numbers and times as text.

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
// Rounding a probability up could show the threshold for an alert that is not raised.
export const hundredths = (value) => (Math.floor(100 * value + 1e-9) / 100).toFixed(2);

const twoDigits = (value) => String(Math.floor(value)).padStart(2, "0");
const TIME_OF_DAY = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const DATE = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });

export function offset(seconds) {
  const tenths = Math.round(10 * seconds);
  const whole = Math.floor(tenths / 10);
  const hours = Math.floor(whole / 3600);
  const minutes = hours ? `${hours}:${twoDigits((whole / 60) % 60)}` : Math.floor(whole / 60);
  return `${minutes}:${twoDigits(whole % 60)}${tenths % 10 ? `.${tenths % 10}` : ""}`;
}

export function duration(seconds) {
  if (seconds < 59.5) return `${+seconds.toPrecision(2)} s`;
  const [size, large, small] = seconds < 3599.5 ? [1, "min", "s"] : [60, "h", "min"];
  const count = Math.round(seconds / size);
  return `${Math.floor(count / 60)} ${large}${count % 60 ? ` ${count % 60} ${small}` : ""}`;
}

/** Writes a source's times. A live source has times of day, in the browser's time zone. */
export function clockOf(source) {
  const isLive = source.origin !== undefined;
  const date = (seconds) => new Date(Math.round(1000 * (source.origin + seconds)));
  const day = (seconds) => DAY.format(date(seconds));
  const hasDays = isLive && day(source.start) !== day(source.end);
  const time = (seconds) => (isLive ? TIME_OF_DAY.format(date(seconds)) : offset(seconds));
  const at = (seconds) => (hasDays ? `${day(seconds)} ${time(seconds)}` : time(seconds));
  return {
    isLive,
    at,
    span: ({ start, end }) =>
      `${at(start)} – ${hasDays && day(start) !== day(end) ? at(end) : time(end)}`,
    began: isLive ? DATE.format(date(source.start)) : "",
    // Added to a time, it makes whole minutes and hours of the day into round numbers.
    shift: isLive ? source.origin - 60 * date(source.start).getTimezoneOffset() : 0,
    tick(seconds, step) {
      if (!isLive || step < 60) return time(seconds);
      return time(seconds) === "00:00:00" ? day(seconds) : time(seconds).slice(0, 5);
    },
  };
}
