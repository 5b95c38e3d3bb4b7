// Shows a view, which is what api.js fetched or what an export holds.
"use strict";

const HEALTH = { good: "Good", fair: "Fair", alert: "Alert", idle: "Idle" };

function showView({ overview, history, sessions, details }, chosenId) {
  $("main").hidden = false;
  showSummary(overview.summary);
  showMisses(overview.summary);
  showWorkers(overview);
  showNodes(overview.nodes);
  showSessions(sessions, chosenId, history.points.at(-1).at, Object.keys(overview.tenants).length > 1);
  plotHistory(history);
  showSession(details[chosenId]);
}

function meter(share, colour) {
  return el("span.meter", el("i", { style: `width: ${Math.min(1, share || 0) * 100}%; background: var(--${colour})` }));
}

const pair = (left, right) => el("span.pair", left, el("span.value", right));
const nameOf = (text) => el("span.name", { title: text }, text);

function showSummary(summary) {
  const { cost, first_token_ms: firstToken, health } = summary;
  const figure = (id, label, value, note) =>
    el("div", { id }, el("h2", label), el("p.figure", value), el("p.note", note));
  const saving = 1 - cost.with_caching / cost.without_caching;
  const failed = summary.failed_requests > 0 && el("span.alert", ` · ${format.number(summary.failed_requests)} failed`);
  const verdict = el(`span.pill.${health}`, HEALTH[health]);
  const change = cost.without_caching > 0 && `${format.percent(Math.abs(saving), 0)} ${saving < 0 ? "more" : "less"}`;
  fill(
    $("#summary"),
    figure("hit-rate", "Hit rate", [el("b", format.percent(summary.hit_rate)), verdict],
      [`${format.short(summary.prompt_tokens)} tokens · ${format.count(summary.requests, "request")}`, failed]),
    figure("efficiency", "Efficiency", el("b", format.percent(summary.efficiency)),
      `${format.short(summary.read_tokens)} read · ${format.short(summary.written_tokens)} written`),
    figure("first-token", "First token", [el("b", format.milliseconds(firstToken?.p50)), el("small", "p50")],
      firstToken
        ? `p90 ${format.milliseconds(firstToken.p90)} · p99 ${format.milliseconds(firstToken.p99)}`
        : "No streamed replies"),
    figure("saved", "GPU-seconds saved", el("b", format.seconds(summary.gpu_seconds_saved)), "of prefill, estimated"),
    figure("cost", "Input cost", [el("b", format.money(cost.with_caching)), el("small", change)],
      `${format.money(cost.without_caching)} without caching`),
  );
}

function showMisses({ misses, requests }) {
  const items = misses.map((miss) => el("li",
    pair(el("span", el("b", format.cause(miss.cause)), el("small", format.count(miss.requests, "request"))),
      format.short(miss.tokens)),
    meter(miss.tokens / misses[0].tokens, "alert"),
    el("p.note", miss.fix.split(/(--[\w-]+)/).map((part, index) => (index % 2 ? el("code", part) : part))),
    miss.flags.map((flag) => el("code.flag", format.shellWord(flag)))));
  const empty = el("li.empty", requests ? "No avoidable misses in this window" : "No requests in this window");
  fill($("#misses"), items.length ? items : empty);
}

// A tenant among several is told nothing of the fleet, so this panel and the next hide when they have nothing.
function showWorkers({ workers, nodes, load_skew, waiting_requests }) {
  $("#fleet").hidden = !workers.length && !nodes.length;
  $("#workers-card").hidden = !workers.length;
  const most = Math.max(...workers.map((worker) => worker.prompt_tokens));
  const skew = load_skew == null ? "" : `skew ${load_skew.toFixed(2)}× · `;
  fill($("#load"), `${skew}${format.number(waiting_requests)} waiting`);
  fill($("#workers"), workers.map((worker) => el("li", { title: worker.models.join(", ") },
    pair(nameOf(worker.name), `${format.short(worker.prompt_tokens)} tokens`),
    meter(worker.prompt_tokens / most, worker.up ? "read" : "plain"),
    worker.up
      ? el("p.note", `${worker.running_requests} running · ${format.short(worker.context_tokens)} in context`)
      : el("p.note.alert", `Down: ${worker.problem ?? "no answer yet"}`))));
}

function showNodes(nodes) {
  $("#nodes-card").hidden = !nodes.length;
  const tierFill = (tier, { used_bytes: used, capacity_bytes: capacity }) => el("div.note",
    pair(el("span", TIERS[tier]), `${format.bytes(used)} of ${format.bytes(capacity)}`), meter(used / capacity, tier));
  fill($("#nodes"), nodes.map((node) => el("li",
    pair(nameOf(node.address),
      node.is_draining ? el("span.pill.fair", "Draining") : format.count(node.leases.live, "lease")),
    tierFill("dram", node.dram),
    node.disk && tierFill("disk", node.disk),
    node.problems.map((problem) => el("p.note.alert", problem)))));
}

function showSessions({ items, total }, chosenId, now, hasTenants) {
  const shown = total > items.length ? `latest ${items.length} of ` : "";
  fill($("#session-count"), `${shown}${format.number(total)} in this window`);
  // By when they began. In order of activity, rows would swap places under the pointer.
  const rows = [...items].sort((a, b) => b.first_at - a.first_at).map((session) => {
    const age = format.ago(now - session.last_at);
    const facts = [hasTenants && session.tenant, format.count(session.requests, "turn"), age];
    return el("button", { "data-id": session.id, "aria-pressed": session.id === chosenId },
      pair(nameOf(format.session(session)), format.percent(session.hit_rate, 0)),
      pair(el("span.note.name", facts.filter(Boolean).join(" · ")), meter(session.hit_rate, "read")));
  });
  const empty = el("p.empty", "No sessions in this window. One without a session id shows from its second turn.");
  fill($("#sessions"), rows.length ? rows : empty);
}

function showSession(session) {
  $("#session").hidden = !session;
  if (!session) return;
  const { cost } = session;
  fill($("#session-name"), format.session(session));
  fill($("#session-facts"), [
    `${format.percent(session.hit_rate)} of ${format.short(session.prompt_tokens)} tokens cached`,
    `${format.short(session.missed_tokens)} lost to misses`,
    `${format.money(cost.with_caching)} against ${format.money(cost.without_caching)} without caching`,
  ].join(" · "));
  plotTurns(session);
}
