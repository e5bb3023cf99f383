// Routes on the URL's query string, because links within a report use the fragment.

import { showAudit, showAudits } from "./audits.js";
import { getElement, watchToken } from "./api.js";
import { showModels } from "./explain.js";
import { showRecords, watchRecordsForm } from "./records.js";

let currentSearch;

function showView() {
  const query = new URLSearchParams((currentSearch = location.search));
  const isAudits = query.has("audits") || query.has("audit");
  const isRecords = !isAudits && query.has("records");
  document.title = "whyserve";
  getElement("token-form").hidden = true;
  for (const [view, isShown] of Object.entries({ explain: !isAudits && !isRecords, audits: isAudits, records: isRecords })) {
    getElement(`${view}-view`).hidden = !isShown;
    getElement(`to-${view}`).ariaCurrent = isShown ? "page" : null;
  }
  if (query.has("audit")) showAudit(query.get("audit"));
  else if (isAudits) showAudits(query.get("audits"));
  else if (isRecords) showRecords(query);
  else showModels();
}

function navigate(url) {
  history.pushState(null, "", url);
  showView();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-view]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigate(link.href);
});
addEventListener("popstate", () => location.search === currentSearch || showView());
watchToken(showView);
watchRecordsForm(navigate);
showView();
