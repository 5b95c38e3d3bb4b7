// Saves a view as one HTML file: this same page, with its files inlined and the data in place of the API.
"use strict";

const EXPORT_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";

async function getText(path) {
  const reply = await fetch(path);
  if (!reply.ok) throw new Error(`${path} answered ${reply.status}`);
  return reply.text();
}

async function exportView(view, chosenId) {
  const unread = view.sessions.items.map((session) => session.id).filter((id) => !view.details[id]);
  const details = { ...view.details, ...(await fetchDetails(unread)) };
  const snapshot = { view: { ...view, details }, chosenId };

  // From the page as it is served, not as it stands, so that nothing typed into it can come along.
  const page = new DOMParser().parseFromString(await getText("ui"), "text/html");
  const link = page.querySelector("link[rel=stylesheet]");
  link.replaceWith(el("style", await getText(link.getAttribute("href"))));
  for (const script of page.querySelectorAll("script[src]")) {
    const code = await getText(script.getAttribute("src"));
    script.removeAttribute("src");
    script.textContent = code.replace(/<(?=\/?script|!--)/gi, "\\x3c");
  }
  // With no "<" in the data, no name can end its tag.
  const json = JSON.stringify(snapshot).replaceAll("<", "\\u003c");
  page.head.append(
    el("meta", { "http-equiv": "content-security-policy", content: EXPORT_POLICY }),
    el("script", { id: "snapshot", type: "application/json" }, json),
  );

  const file = new Blob(["<!doctype html>\n", page.documentElement.outerHTML], { type: "text/html" });
  const stamp = new Date().toISOString().slice(0, 19).replaceAll(":", "");
  const href = URL.createObjectURL(file);
  el("a", { href, download: `kvlane-${stamp}Z.html` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
