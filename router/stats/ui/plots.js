// The two plots. Their colours come from style.css, so they follow the light or dark scheme.
"use strict";

const TIERS = { gpu: "GPU", dram: "DRAM", disk: "Disk", peer: "Peer" };
const GOOD_HIT_RATE = 0.8;
const MIN_BARS = 24; // room is left for this many, or the first few would be as wide as the plot
const MAX_STEMS = 50; // from a miss's mark to its bar; plotly is slow with many shapes

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const dotted = (colour) => ({ width: 1, dash: "2px,3px", color: cssValue(colour) });
// Plotly reads its labels as HTML.
const plotText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function bars(name, colour, x, y, hoverFormat) {
  const hovertemplate = `${name}: %{y:${hoverFormat}}<extra></extra>`;
  return { type: "bar", name, x, y, marker: { color: cssValue(colour), line: { width: 0 } }, hovertemplate };
}

function drawPlot(id, traces, { xaxis, yaxis, ...layout }) {
  const plot = $(`#${id}`);
  const swatch = ({ marker }) => el(marker.symbol ? "i.mark" : "i", { style: `background: ${marker.color}` });
  fill($(`#${id}-legend`), traces.filter((t) => t.name).map((t) => el("span", swatch(t), t.name)));
  if (!window.Plotly) return fill(plot, el("p.empty", "Plots need the plotly package where the router runs."));
  const [line, font] = [cssValue("line"), { family: cssValue("sans"), size: 12, color: cssValue("muted") }];
  const axis = { fixedrange: true, zeroline: false, automargin: true, ticklabelstandoff: 6, gridcolor: line };
  Plotly.react(plot, traces, {
    font,
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 40, r: 4, t: 10, b: 26 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    barmode: "stack",
    bargap: 0.2,
    showlegend: false,
    dragmode: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: cssValue("card"), bordercolor: line, font: { ...font, color: cssValue("text") } },
    xaxis: { ...axis, showgrid: false, showspikes: false, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }, { displayModeBar: false });
}

function plotHistory({ step_s, points }) {
  // The last step is still running, so its `at` is not yet its end.
  const ends = points.map((point) => Math.ceil(point.at / step_s) * step_s);
  const date = (seconds) => new Date(seconds * 1000);
  const x = ends.map((end) => date(end - step_s / 2));
  const isSplit = (point) => Object.values(point.hit_rate_by_tier).some(Boolean);
  const series = (name, colour, shareOf) => bars(name, colour, x, points.map(shareOf), ".1%");

  const hasTiers = points.some(isSplit);
  const traces = Object.entries(hasTiers ? TIERS : {}).map(([tier, name]) =>
    series(name, tier, (point) => (isSplit(point) ? point.hit_rate_by_tier[tier] : null)));
  // Workers without a store say how much they reused, but not from where.
  if (!hasTiers || points.some((point) => point.hit_rate && !isSplit(point))) {
    traces.push(series("Cached", hasTiers ? "plain" : "read", (point) => (isSplit(point) ? null : point.hit_rate)));
  }

  const last = ends.at(-1);
  const isEmpty = points.every((point) => point.hit_rate == null);
  fill($("#history-title"), hasTiers ? "Hit rate by tier" : "Hit rate");
  drawPlot("history", traces.map((trace) => ({ ...trace, width: step_s * 1000 * 0.8 })), {
    xaxis: {
      type: "date",
      range: [date(last - step_s * Math.max(points.length, MIN_BARS)), date(last)],
      tickformat: step_s * points.length < 600 ? "%H:%M:%S" : "%H:%M",
      hoverformat: "%H:%M:%S",
      nticks: Math.floor($("#history").clientWidth / 90),
      tickangle: 0,
    },
    yaxis: { range: [0, 1.01], tickformat: ".0%", dtick: 0.2 },
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: GOOD_HIT_RATE, y1: GOOD_HIT_RATE, line: dotted("muted") }],
    annotations: isEmpty
      ? [{ text: "No requests in this window", xref: "paper", x: 0.5, y: 0.5, showarrow: false, font: { size: 14 } }]
      : [],
  });
}

function plotTurns({ turns }) {
  const x = turns.map((_, index) => index + 1);
  const missed = turns.map((turn, index) => ({ ...turn, number: index + 1 })).filter((turn) => turn.miss_cause);
  const markHeight = 1.06 * Math.max(...turns.map((turn) => turn.prompt_tokens)); // clear of every bar
  const slots = Math.max(turns.length, MIN_BARS);

  const fullPrice = turns.map((turn) => turn.prompt_tokens - (turn.cached_tokens ?? 0));
  const traces = [
    bars("Cached", "read", x, turns.map((turn) => turn.cached_tokens ?? 0), ","),
    {
      ...bars("Full price", "plain", x, fullPrice, ","),
      customdata: turns.map((turn) => plotText(turn.worker ?? "")),
      hovertemplate: "Full price: %{y:,}, on %{customdata}<extra></extra>",
    },
    {
      type: "scatter",
      name: "Miss",
      mode: "markers+text",
      x: missed.map((turn) => turn.number),
      y: missed.map(() => markHeight),
      text: missLabels(missed, slots),
      textposition: missed.map(({ number }) =>
        (number < slots * 0.1 ? "top right" : number > slots * 0.9 ? "top left" : "top center")),
      textfont: { color: cssValue("alert") },
      marker: { color: cssValue("alert"), symbol: "triangle-down", size: 9 },
      customdata: missed.map((turn) => `${format.cause(turn.miss_cause)}: ${format.number(turn.missed_tokens)} lost`),
      hovertemplate: "%{customdata}<extra></extra>",
      cliponaxis: false,
    },
  ];
  drawPlot("turns", traces, {
    xaxis: { range: [0.4, slots + 0.6], tickprefix: "Turn ", showtickprefix: "first", tickformat: "d", nticks: 10 },
    yaxis: { range: [0, markHeight * 1.1], tickformat: "~s", nticks: 6 },
    shapes: missed.slice(-MAX_STEMS).map(({ number, prompt_tokens }) => (
      { type: "line", x0: number, x1: number, y0: prompt_tokens, y1: markHeight, line: dotted("alert") })),
  });
}

// A miss is named where its cause changes and there is room. The rest are named on hover.
function missLabels(missed, slots) {
  const width = $("#turns").clientWidth;
  if (width < 480) return missed.map(() => ""); // a label would span several marks
  const turnsPerLabel = (slots * 170) / width;
  let named = null;
  return missed.map((turn) => {
    if (named && (named.miss_cause === turn.miss_cause || turn.number - named.number < turnsPerLabel)) return "";
    named = turn;
    return format.cause(turn.miss_cause);
  });
}
