// Keyboard shortcuts, row navigation and asynchronously loaded panels.
// Pressing the key in an element's data-key attribute clicks or focuses that element.
"use strict";

const queryAll = (selector) => [...document.querySelectorAll(selector)];
const createElement = (tagName, ...children) => {
  const element = document.createElement(tagName);
  element.append(...children);
  return element;
};
const TEXT_INPUT_SELECTOR = "input:not([type=checkbox]), textarea, select";
const rowLinks = queryAll("[data-rows] tr").map((row) => row.querySelector("a"));

function moveRowFocus(offset) {
  const index = rowLinks.findIndex((link) => link.closest("tr").contains(document.activeElement));
  rowLinks[Math.min(Math.max(index + offset, 0), rowLinks.length - 1)].focus();
}

function focusInput(input) {
  input.focus();
  if (input.type === "search") input.select();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches(TEXT_INPUT_SELECTOR)) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const target = queryAll("[data-key]").find((element) => element.dataset.key === event.key);
  const rowOffset = { j: 1, k: -1 }[event.key];
  if (document.querySelector("dialog[open]") || !(target || (rowOffset && rowLinks.length))) return;
  event.preventDefault();
  if (!target) moveRowFocus(rowOffset);
  else if (target.matches(TEXT_INPUT_SELECTOR)) focusInput(target);
  // Key auto-repeat must not submit verdicts on consecutive cases.
  else if (!event.repeat) target.click();
});

document.querySelector("#show-shortcuts")?.addEventListener("click", () => {
  const shortcuts = queryAll("[data-key]").map(({ dataset }) => [dataset.description, dataset.key]);
  if (rowLinks.length) shortcuts.unshift(["Move down", "j"], ["Move up", "k"], ["Open", "Enter"]);
  const rows = shortcuts.map(([description, key]) =>
    createElement("div", createElement("dt", description), createElement("dd", createElement("kbd", key))),
  );
  document.querySelector("#shortcuts dl").replaceChildren(...rows);
  document.querySelector("#shortcuts").showModal();
});

for (const link of rowLinks) {
  link.closest("tr").addEventListener("click", (event) => {
    if (!event.target.closest("a") && getSelection().isCollapsed) link.click();
  });
}

async function loadPanel(panel, url) {
  panel.ariaBusy = "true";
  panel.dataset.url = url;
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(response.statusText);
    const fragment = await response.text();
    if (panel.dataset.url !== url) return; // a later request has superseded this one
    // The server escapes the fragment, and the content security policy blocks inline scripts.
    panel.innerHTML = fragment;
    panel.dispatchEvent(new Event("load"));
    panel.querySelector("[data-continue]")?.click();
  } catch (error) {
    const retryLink = Object.assign(createElement("a", "Try again"), { href: url });
    retryLink.dataset.load = "";
    const message = `This could not be loaded (${error.message}). `;
    panel.replaceChildren(createElement("p", message, retryLink));
  }
  panel.ariaBusy = "false";
}

for (const panel of queryAll("[data-panel]")) {
  loadPanel(panel, panel.dataset.panel);
  panel.addEventListener("click", (event) => {
    const link = event.target.closest("[data-load]");
    if (!link) return;
    event.preventDefault();
    loadPanel(panel, link.href);
  });
}
