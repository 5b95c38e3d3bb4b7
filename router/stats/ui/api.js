// Reads the router's stats API. Paths are relative, so that the page works behind a proxy's prefix.
"use strict";

const LISTED_SESSIONS = 50;
const TIMEOUT_MS = 10_000;
const KEY_ITEM = "kvlane-key";

// An error has a `status` if the router answered.
async function getJson(path) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.ok) return reply.json();
  const body = await reply.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? reply.statusText), { status: reply.status });
}

// All but the sessions' turns, which fetchDetails adds.
async function fetchView(timeWindow) {
  const [overview, history, sessions] = await Promise.all([
    getJson(`stats?window=${timeWindow}`),
    getJson(`stats/history?window=${timeWindow}`),
    getJson(`stats/sessions?window=${timeWindow}&limit=${LISTED_SESSIONS}`),
  ]);
  delete overview.recent; // not shown, so it should not travel in an export
  return { timeWindow, overview, history, sessions, details: {} };
}

// Sessions by id, less those that the router has forgotten. One at a time, to leave the router to its traffic.
async function fetchDetails(ids) {
  const details = {};
  for (const id of ids.filter(Boolean)) {
    try {
      details[id] = await getJson(`stats/sessions/${encodeURIComponent(id)}`);
    } catch (error) {
      if (error.status !== 404) throw error;
    }
  }
  return details;
}
