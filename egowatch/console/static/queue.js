// The queue's filter form, and the page and row to which a case returns.
"use strict";

const filterForm = document.querySelector(".filters");
const caseHeading = document.querySelector("#heading");
// { queue, url, index, case, alert }: the filters' URL, the page's URL, and the last opened row.
const queuePosition = JSON.parse(sessionStorage.getItem("queue-position"));
const saveQueuePosition = (position) => sessionStorage.setItem("queue-position", JSON.stringify(position));

function buildFilterQuery(overrides = {}) {
  const fields = Object.entries({ ...Object.fromEntries(new FormData(filterForm)), ...overrides });
  return new URLSearchParams(fields.filter(([, value]) => value));
}

function setUpFilters() {
  const { search, status } = filterForm.elements;
  // The back-forward cache restores the controls as they were left, not as the URL has them.
  addEventListener("pageshow", ({ persisted }) => persisted && filterForm.reset());
  filterForm.addEventListener("submit", (event) => {
    event.preventDefault();
    // A new search covers every status.
    const isNewSearch = search.value !== search.defaultValue;
    location.assign(`/?${buildFilterQuery({ status: isNewSearch ? "" : status.value })}`);
  });
  for (const link of queryAll("[data-apply-filters]")) {
    link.addEventListener("click", () => (link.search = buildFilterQuery({ status: link.dataset.applyFilters })));
  }
  for (const select of filterForm.querySelectorAll("select")) {
    // Each arrow key changes a closed select, so the keyboard applies a choice only with Enter.
    let usesKeyboard = false;
    select.addEventListener("pointerdown", () => (usesKeyboard = false));
    select.addEventListener("keydown", ({ key }) => {
      usesKeyboard = true;
      if (key === "Enter") filterForm.requestSubmit();
    });
    select.addEventListener("change", () => usesKeyboard || filterForm.requestSubmit());
  }
}

function setUpRows() {
  const rows = queryAll("[data-rows] tr");
  const url = new URL(location);
  url.searchParams.delete("decided");
  rows.forEach((row, index) => {
    const position = { ...row.dataset, queue: filterForm.dataset.queue, url: url.href, index };
    rowLinks[index].addEventListener("click", () => saveQueuePosition(position));
  });
  if (queuePosition?.url !== url.href) return;
  const findRow = (name) => rows.find((row) => row.dataset[name] === queuePosition[name]);
  // A decided row has left the page, and its successor has its index.
  const row = findRow("alert") ?? findRow("case") ?? rows[queuePosition.index] ?? rows.at(-1);
  row?.querySelector("a").focus();
}

function setUpReturnLink() {
  const link = document.querySelector("#queue-link");
  if (queuePosition?.queue !== link.getAttribute("href")) return;
  link.href = queuePosition.url;
  saveQueuePosition({ ...queuePosition, ...caseHeading.dataset });
}

if (filterForm) {
  setUpFilters();
  setUpRows();
} else if (caseHeading) {
  setUpReturnLink();
}
