// The input form (model, text or photo) and its results.

import { callApi, createElement, getElement, renderError, renderLoading } from "./api.js";
import { replaceResult, watchWords } from "./words.js";

const [form, results] = [getElement("explain-form"), getElement("results")];
const TEXT = "MODEL_KIND_TEXT";
const IMAGE = "MODEL_KIND_IMAGE";

let models = [];
let textInput = null; // The input of the displayed results. The form may have changed since.
let photo = null;
let inputId = 0; // Increases with each new text or photo. Only a result for the current one stays on the page.
let pending, pendingModels;

const getSelectedModel = () => models[getElement("model").selectedIndex];
const renderNote = (text) => createElement("p", { className: "card muted" }, text);

export async function showModels() {
  const list = getElement("model-list");
  if (form.hidden) list.replaceChildren(renderLoading("Loading the models"));
  pendingModels?.abort();
  const { signal } = (pendingModels = new AbortController());
  let listedModels;
  try {
    listedModels = JSON.parse(await callApi("models", { signal })).models;
  } catch (error) {
    if (!signal.aborted) list.replaceChildren(renderError(error, showModels));
    return;
  }
  const before = getSelectedModel();
  // Explainable models first.
  models = listedModels.toSorted((a, b) => !isUsable(a) - !isUsable(b));
  form.hidden = !models.length;
  list.replaceChildren(models.length ? "" : renderNote("This server has no model yet. Export one as ROOT/NAME/1 in its model root, and load this page again."));
  const describeKind = ({ kind }) => ({ [TEXT]: "text", [IMAGE]: "images" })[kind] ?? "cannot be explained";
  fillSelect("model", models.map((info) => [info.model.name, `${info.model.name} (${describeKind(info)})`]), before?.model.name);
  if (models.length) showModel({ keep: getSelectedModel().model.name === before?.model.name });
  else {
    pending?.abort();
    results.replaceChildren();
  }
}

const isUsable = ({ kind }) => kind === TEXT || kind === IMAGE;

function fillSelect(id, options, selectedValue) {
  getElement(id).replaceChildren(...options.map(([value, name]) => new Option(name, value, false, String(value) === selectedValue)));
  getElement(id).disabled = options.length < 2 && id !== "model";
}

function showModel({ keep }) {
  const model = getSelectedModel();
  const getPreviousValue = (id) => (keep ? getElement(id).value : undefined);
  // Behind TF-Serving, the served version need not be in the model root.
  const served = model.model.version === undefined ? [] : [model.model.version];
  const versions = [...new Set([...served, ...model.versions.toReversed()].map(String))].map((version) => [version, version]);
  fillSelect("version", versions, getPreviousValue("version"));
  fillSelect("other-version", versions.length > 1 ? [["", "none"], ...versions.map(([version]) => [version, `version ${version}`])] : [["", "none"]], getPreviousValue("other-version"));
  // By name, because versions may order their classes differently.
  fillSelect("target", [["", "predicted class"], ...model.classes.map((name) => [name, name])], getPreviousValue("target"));
  getElement("model-problem").textContent = model.problem;
  getElement("model-problem").hidden = !model.problem;
  getElement("text-fields").hidden = model.kind !== TEXT;
  getElement("drop").hidden = model.kind !== IMAGE;
  if (!keep && textInput) textInput.deleted = []; // The spans refer to the previous model's tokens.
  explainForm();
}

/** Explains what the form holds now. Deleted words stay deleted only if its text is unchanged. */
function explainForm() {
  const input = getElement("text").value.trim() ? readText() : null;
  if (JSON.stringify(input) !== JSON.stringify(textInput && { ...textInput, deleted: [] })) {
    textInput = input;
    inputId += 1;
  }
  explainInput();
}

function readText() {
  const lines = getElement("inputs").value.split("\n").filter((line) => line.trim());
  const inputs = Object.fromEntries(lines.map((line) => line.split("=")).map(([name, ...value]) => [name.trim(), value.join("=").trim()]));
  const pair = getElement("pair").value;
  return { text: getElement("text").value, pair: pair.trim() ? pair : null, inputs, deleted: [] };
}

function explainInput() {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  const { kind, model } = getSelectedModel();
  const body = { [TEXT]: textInput && JSON.stringify(textInput), [IMAGE]: photo }[kind];
  getElement("restore").hidden = !textInput?.deleted.length;
  getElement("announcement").textContent = "";
  if (!body) {
    const hints = { [TEXT]: "Type a text above to see which words decide its class.", [IMAGE]: "Choose a photo above to see which regions decide its class." };
    return results.replaceChildren(renderNote(hints[kind] ?? "Choose another model, or fix the error above."));
  }
  const versions = [...new Set([getElement("version").value, getElement("other-version").value].filter(Boolean))];
  const containers = versions.map((version) => {
    const key = JSON.stringify([model.name, version, inputId]);
    const container = [...results.children].find((child) => child.dataset.key === key) ?? createElement("div", {}, renderLoading("Explaining"));
    container.dataset.key = key;
    const query = new URLSearchParams({ version });
    if (getElement("target").value) query.set("target", getElement("target").value);
    const path = `models/${encodeURIComponent(model.name)}/${kind === TEXT ? "text" : "image"}?${query}`;
    showResult(container, callApi(path, { method: "POST", body, signal }), signal, versions.length > 1 ? `(Version ${version})` : "");
    return container;
  });
  // Moving a result would take the focus from its word.
  if (containers.length !== results.children.length || containers.some((container, index) => container !== results.children[index])) {
    results.replaceChildren(...containers);
  }
}

async function showResult(container, response, signal, versionLabel) {
  container.ariaBusy = "true";
  try {
    replaceResult(container, await response);
    getElement("announcement").textContent = [...results.querySelectorAll("h2")].map((heading) => heading.textContent).join(". ");
  } catch (error) {
    if (signal.aborted) return;
    if (["PAIR_MISMATCH", "BAD_INPUT", "INCOMPLETE_CONFIG"].includes(error.reason)) getElement("more").open = true;
    const isEdited = getSelectedModel().kind === TEXT && textInput.deleted.length > 0;
    // Remove the previous result, which could be mistaken for this input's.
    container.replaceChildren(renderError(error, explainForm, [versionLabel, isEdited && error.status === 400 ? "Restore the words to continue." : ""].join(" ")));
    if (isEdited && error.status === 400) getElement("restore").focus();
  }
  container.ariaBusy = "false";
}

function selectPhoto(file) {
  if (!file || form.hidden) return;
  if (getSelectedModel().kind !== IMAGE) {
    const index = models.findIndex(({ kind }) => kind === IMAGE);
    if (index < 0) return results.replaceChildren(renderNote("No model on this server takes images. Type a text instead."));
    getElement("model").selectedIndex = index;
  }
  const keep = !getElement("drop").hidden;
  photo = file;
  inputId += 1;
  getElement("photo-name").textContent = file.name;
  showModel({ keep });
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (textInput) textInput.deleted = [];
  explainForm();
  if (!textInput) getElement("text").focus();
};
for (const id of ["text", "pair"]) {
  getElement(id).onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
}
getElement("model").onchange = () => showModel({ keep: false });
for (const id of ["version", "other-version", "target"]) getElement(id).onchange = explainForm;

watchWords(results, ([start, end]) => {
  const disjoint = textInput.deleted.filter((span) => span[1] <= start || end <= span[0]);
  textInput.deleted = disjoint.length < textInput.deleted.length ? disjoint : [...disjoint, [start, end]];
  explainInput();
});
getElement("restore").onclick = () => {
  textInput.deleted = [];
  getElement("restore").previousElementSibling.focus();
  explainInput();
};

getElement("photo").onchange = ({ target }) => {
  selectPhoto(target.files[0]);
  target.value = ""; // So that the same file can be chosen again.
};
const hasFiles = (event) => !getElement("explain-view").hidden && event.dataTransfer.types.includes("Files");
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  form.classList.add("dragging");
};
document.ondragleave = () => form.classList.remove("dragging");
document.ondrop = (event) => {
  form.classList.remove("dragging");
  if (!hasFiles(event)) return;
  event.preventDefault();
  selectPhoto(event.dataTransfer.files[0]);
};
// Word processors put an image of the copied text beside the text itself, so a text model takes no pasted file.
document.onpaste = (event) => getElement("drop").offsetParent && selectPhoto(event.clipboardData.files[0]);
