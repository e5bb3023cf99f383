// Looks recorded predictions up. The form's fields are kept in the URL, so that a lookup can be shared.

import { callApi, createElement, getElement, renderError, renderLoading } from "./api.js";

const form = getElement("records-form");
const results = getElement("record-results");
let pending;

export async function showRecords(query) {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  const fields = { request_id: query.get("request_id") ?? "", period: query.get("period") ?? "" };
  for (const [name, value] of Object.entries(fields)) form.elements[name].value = value;
  if (query.has("row")) fields.row = query.get("row"); // Set by the links of a list.
  results.replaceChildren(renderLoading("Looking up the records"));
  try {
    const { models } = JSON.parse(await callApi("models", { signal }));
    // A model that is no longer served may still have records.
    const names = new Set([...models.map((info) => info.model.name), query.get("model")].filter(Boolean));
    form.elements.model.replaceChildren(...[...names].map((name) => new Option(name, name, false, name === query.get("model"))));
    if (!names.size) return results.replaceChildren(createElement("p", { className: "card" }, "This server has no models."));
    const model = encodeURIComponent(form.elements.model.value);
    results.innerHTML = await callApi(`models/${model}/records?${new URLSearchParams(fields)}`, { signal });
  } catch (error) {
    if (!signal.aborted) results.replaceChildren(renderError(error, () => showRecords(query)));
  }
}

export function watchRecordsForm(navigate) {
  form.elements.model.onchange = () => form.requestSubmit();
  form.onsubmit = (event) => {
    event.preventDefault();
    navigate(`?records&${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
  };
}
