// The list of stored audits, and the report of a single audit.

import { callApi, createElement, getElement, renderError, renderLoading } from "./api.js";

const view = getElement("audits-view");
let pending, savedUrl;

async function loadView(path, activity, render) {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  view.replaceChildren(renderLoading(activity));
  try {
    render(await callApi(path, { signal }));
    if (view.hidden) return;
    const heading = view.querySelector("h1");
    document.title = `${heading.textContent} · whyserve`;
    heading.tabIndex = -1;
    heading.focus({ preventScroll: true });
  } catch (error) {
    if (!signal.aborted) view.replaceChildren(renderError(error, () => loadView(path, activity, render)));
  }
}

export function showAudits(start) {
  loadView(`audits?start=${Number(start) || 0}`, "Loading the stored audits", (html) => {
    view.innerHTML = html;
    for (const time of view.querySelectorAll("time")) {
      time.textContent = new Date(time.dataset.seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    }
  });
}

export function showAudit(id) {
  // The response is inserted as trusted HTML, so the path must contain nothing but an id.
  if (!/^[0-9a-f]{32}\/[0-9a-f]{24}$/.test(id)) return showAudits();
  loadView(`audits/${id}`, "Rendering the report", (html) => {
    view.innerHTML = html.slice(html.indexOf("<main>") + "<main>".length, html.lastIndexOf("</main>"));
    URL.revokeObjectURL(savedUrl);
    savedUrl = URL.createObjectURL(new Blob([html], { type: "text/html" }));
    const back = createElement("a", { href: "?audits" }, "← All audits");
    back.dataset.view = "";
    const save = createElement("a", { href: savedUrl, download: `whyserve-${id.slice(-24, -16)}.html` }, "Save as a file");
    view.prepend(createElement("p", { className: "report-actions" }, back, save));
    getElement(location.hash.slice(1))?.scrollIntoView();
  });
}
