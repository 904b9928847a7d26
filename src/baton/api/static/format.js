// Numbers as people read them.

export const NONE = "–";

export function duration(ms) {
  if (ms == null) return NONE;
  if (ms < 999.5) return `${Number(ms.toFixed(ms < 10 ? 1 : 0))} ms`;
  return `${Number((ms / 1000).toFixed(ms < 10_000 ? 2 : 1))} s`;
}

export function count(value) {
  if (value == null) return NONE;
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export const percent = (value) => (value == null ? NONE : `${Math.round(value)}%`);

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const ago = (seconds) => (seconds < 60 ? `${Math.floor(seconds)} s ago` : `${Math.floor(seconds / 60)} min ago`);

export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
