// Refreshes the health page while it is visible, keeping its open sections and scroll positions.
"use strict";

const REFRESH_INTERVAL_MILLISECONDS = 5_000;
const REQUEST_TIMEOUT_MILLISECONDS = 30_000;

async function fetchHealth() {
  const response = await fetch("/health", { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS) }).catch(() => {
    throw new Error("the console did not answer");
  });
  if (response.status === 401) throw new Error("your sign-in has expired; reload the page to sign in");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("[role=alert]")?.textContent ?? response.statusText);
  return page.querySelector("#health");
}

// The state of the sections that the user has opened or closed, by id.
const isOpenById = new Map();
document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) isOpenById.set(details.id, !details.open);
});

function replaceHealth(health) {
  const offsets = queryAll("#health .scroll").map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  const focusedSectionId = document.activeElement.closest("details")?.id;
  for (const details of health.querySelectorAll("details")) details.open = isOpenById.get(details.id) ?? details.open;
  document.querySelector("#health").replaceWith(health);
  queryAll("#health .scroll").forEach((element, index) => element.scrollTo(...(offsets[index] ?? [0, 0])));
  document.getElementById(focusedSectionId)?.querySelector("summary").focus({ preventScroll: true });
}

async function refreshHealth() {
  // Replacing the content would clear the text that the user is copying.
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      replaceHealth(await fetchHealth());
    } catch (error) {
      const notice = document.querySelector("#refresh-error");
      notice.textContent = `These figures are out of date: ${error.message}`;
      notice.hidden = false;
    }
  }
  setTimeout(refreshHealth, REFRESH_INTERVAL_MILLISECONDS);
}

setTimeout(refreshHealth, REFRESH_INTERVAL_MILLISECONDS);
