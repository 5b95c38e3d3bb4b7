// Numbers and names as people read them. A figure that is not known is a dash.
"use strict";

const format = {
  number: (value, options) => (value == null ? "–" : value.toLocaleString("en-US", options)),
  short: (value) => format.number(value, { notation: "compact", maximumSignificantDigits: 3 }),
  count: (value, noun) => `${format.number(value)} ${noun}${value === 1 ? "" : "s"}`,
  percent: (share, digits = 1) => (share == null ? "–" : `${(share * 100).toFixed(digits)}%`),
  milliseconds: (ms) => (ms == null ? "–" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`),
  seconds: (value) => format.number(value, { maximumFractionDigits: value < 100 ? 1 : 0 }),
  cause: (cause) => cause[0].toUpperCase() + cause.slice(1).replaceAll("_", " "),
  session: (session) => session.name || `Unnamed ${session.id.slice(-8)}`,

  money(value) {
    const digits = value > 0 && value < 0.1 ? 4 : value < 1000 ? 2 : 0;
    return `$${format.number(value, { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
  },

  bytes(value) {
    const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
    const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
    return `${format.number(value / 1024 ** power, { maximumSignificantDigits: 3 })} ${unit}`;
  },

  ago(seconds) {
    if (seconds < 60) return "just now";
    return seconds < 3600 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
  },

  // Flags get pasted into a shell, and --move-line holds a pattern made from a client's prompt.
  shellWord: (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`),
};
