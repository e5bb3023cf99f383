// The words of an explained text as buttons. A text is one stop for Tab, and the arrow keys move within it.

const listWords = (container) => [...container.querySelectorAll("[data-span]")];
const getSpan = (word) => word.dataset.span.split(",").map(Number);

export function watchWords(root, toggle) {
  root.addEventListener("click", (event) => {
    const word = event.target.closest("[data-span]");
    if (word) toggle(getSpan(word));
  });
  root.addEventListener("focusin", ({ target }) => {
    if (target.dataset.span) for (const word of listWords(target.parentNode)) word.tabIndex = word === target ? 0 : -1;
  });
  root.addEventListener("keydown", (event) => {
    const word = event.target;
    if (!word.dataset.span || event.altKey || event.ctrlKey || event.metaKey) return;
    const words = listWords(word.parentNode);
    const index = words.indexOf(word);
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: words.length - 1 }[event.key];
    if (next !== undefined) words[next]?.focus();
    else if (["Enter", " ", "Delete", "Backspace"].includes(event.key)) toggle(getSpan(word));
    else return;
    event.preventDefault();
  });
}

/** Fills `container` with the server's HTML, and preserves the focused word and open details. */
export function replaceResult(container, html) {
  const focused = container.contains(document.activeElement) && document.activeElement.dataset.span && getSpan(document.activeElement);
  const wasOpen = container.querySelector("details")?.open;
  container.innerHTML = html;
  if (wasOpen) container.querySelector("details").open = true;
  const words = listWords(container);
  if (focused) (words.find((word) => getSpan(word)[1] > focused[0]) ?? words.index(-1))?.focus({ preventScroll: true });
  else if (words.length) words[0].tabIndex = 0;
}
