// Server calls, their bearer token, and the loading and error elements.

export const getElement = (id) => document.getElementById(id);

/** String children are inserted as text, never as HTML. */
export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const TOKEN_KEY = "whyserve-token";
const RETRYABLE_STATUSES = [0, 429, 499, 500, 502, 503, 504];

class ApiError extends Error {
  constructor(message, status, reason) {
    super(message);
    Object.assign(this, { status, reason });
  }
}

/** Returns the response body as text. Throws an `ApiError`, or the reason of `options.signal`. */
export async function callApi(path, options = {}) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  let response, body;
  try {
    response = await fetch(`page/${path}`, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
    body = await response.text();
  } catch {
    options.signal?.throwIfAborted();
    throw new ApiError("The server does not respond. Check that it is running, and try again.", 0);
  }
  if (response.ok) return body;
  const reason = response.headers.get("X-Whyserve-Reason");
  const message = reason ? JSON.parse(body).error : `A proxy returned HTTP status ${response.status}.`;
  if (response.status === 401) showTokenForm(token ? "This server does not know that token. Enter another." : "This server needs a token.");
  if (reason === "MISSING_RIGHT") showTokenForm(`${message} Enter a token that has it.`);
  throw new ApiError(message, response.status, reason);
}

export const renderLoading = (activity) => createElement("p", { className: "card muted", role: "status" }, `${activity} …`);

/** Renders an error of `callApi`. Returns "" if the token form already shows it. */
export function renderError(error, retry, advice = "") {
  if (error.status === 401 || error.reason === "MISSING_RIGHT") return "";
  const card = createElement("div", { className: "card alarm", role: "alert" }, createElement("p", { className: "message" }, `${error.message} ${advice}`));
  if (RETRYABLE_STATUSES.includes(error.status)) card.append(createElement("button", { type: "button", onclick: retry }, "Try again"));
  return card;
}

function showTokenForm(reason) {
  getElement("token-reason").textContent = reason;
  getElement("token-form").hidden = false;
  getElement("token").focus();
}

export function watchToken(onChange) {
  getElement("forget-token").hidden = !sessionStorage.getItem(TOKEN_KEY);
  getElement("forget-token").onclick = () => {
    sessionStorage.removeItem(TOKEN_KEY);
    location.reload(); // Clears the data loaded with the token.
  };
  getElement("token-form").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN_KEY, getElement("token").value.trim());
    getElement("token-form").reset();
    getElement("forget-token").hidden = false;
    onChange();
  };
}
