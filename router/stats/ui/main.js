// Keeps the page's state, refreshes it and handles its controls. An exported file has a snapshot and no router.
"use strict";

const REFRESH_MS = 2000;
const snapshot = JSON.parse($("#snapshot")?.textContent ?? "null");

let view = snapshot?.view;
let chosenId = snapshot?.chosenId;
let timer;
let latestRefresh = 0;

function draw() {
  if (view) showView(view, chosenId);
}

function showState(state, label, problem) {
  document.body.dataset.state = state;
  fill($("#status"), label);
  fill($("#problem"), problem);
  $("#problem").hidden = !problem;
  $("#login").hidden = state !== "locked";
  $("#export").disabled = state !== "live";
  $("#forget-key").hidden = state === "snapshot" || !sessionStorage.getItem(KEY_ITEM);
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const thisRefresh = ++latestRefresh; // a slow answer must not undo a later click
  try {
    const fresh = await fetchView($("#windows :checked").value);
    const id = chosenId ?? fresh.sessions.items[0]?.id;
    fresh.details = await fetchDetails([id]);
    if (thisRefresh !== latestRefresh) return;
    [view, chosenId] = [fresh, fresh.details[id]?.id];
    showState("live", "Live");
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    if (error.status === 401) return askForKey();
    const problem = error.status
      ? `The router answered ${error.status}: ${error.message}`
      : "The router cannot be reached.";
    showState("lost", "Reconnecting", `${problem} ${view ? "These are its last figures. " : ""}Trying again…`);
  }
  timer = setTimeout(refresh, REFRESH_MS);
  draw();
}

function askForKey() {
  if (sessionStorage.getItem(KEY_ITEM)) $("#wrong-key").hidden = false;
  sessionStorage.removeItem(KEY_ITEM);
  view = chosenId = undefined;
  $("main").hidden = true;
  showState("locked", "Locked");
  $("#key").focus();
}

function startLive() {
  document.addEventListener("visibilitychange", refresh);
  $("#windows").addEventListener("change", refresh);
  $("#login").addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY_ITEM, $("#key").value.trim());
    $("#login").reset();
    $("#wrong-key").hidden = true;
    refresh();
  });
  $("#forget-key").addEventListener("click", () => {
    sessionStorage.removeItem(KEY_ITEM);
    location.reload();
  });
  $("#export").addEventListener("click", async () => {
    const problem = $("#export-problem");
    problem.hidden = true;
    try {
      await exportView(view, chosenId);
    } catch (error) {
      fill(problem, `The export failed: ${error.message}`);
      problem.hidden = false;
    }
  });
  refresh();
}

function startSnapshot() {
  const takenAt = new Date(view.history.points.at(-1).at * 1000).toLocaleString();
  showState("snapshot", `Snapshot of the ${view.timeWindow} up to ${takenAt}`);
  $("nav").hidden = true;
  draw();
}

$("#sessions").addEventListener("click", (event) => {
  chosenId = event.target.closest("[data-id]")?.dataset.id ?? chosenId;
  if (snapshot) draw();
  else refresh();
});
window.addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

if (snapshot) startSnapshot();
else startLive();
