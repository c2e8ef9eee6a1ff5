// Submits the forms of a case without leaving the page on failure, and keeps the verdict's draft
// in sessionStorage until the server has recorded it.
"use strict";

const getVerdictForm = () => document.querySelector("#verdict");
const getDraftKey = () => `draft-${getVerdictForm().dataset.draft}`;
const getAlertCheckboxes = () => queryAll("[type=checkbox][name=alert]");

function saveDraft() {
  const { note, analyst, whole_case } = getVerdictForm().elements;
  const draft = {
    note: note.value,
    analyst: analyst?.value === analyst?.defaultValue ? undefined : analyst.value,
    alertIds: getAlertCheckboxes().filter(({ checked }) => checked).map(({ value }) => value),
    wholeCase: whole_case?.checked && whole_case.value,
  };
  sessionStorage.setItem(getDraftKey(), JSON.stringify(draft));
  updateSelectedCount();
}

function restoreDraft() {
  const draft = JSON.parse(sessionStorage.getItem(getDraftKey()));
  const { note, analyst, whole_case } = getVerdictForm().elements;
  note.value = draft?.note ?? note.defaultValue;
  if (analyst && draft?.analyst) analyst.value = draft.analyst;
  for (const checkbox of getAlertCheckboxes()) checkbox.checked = draft?.alertIds.includes(checkbox.value);
  // If the case has gained an alert, the draft does not cover it.
  if (whole_case) whole_case.checked = draft?.wholeCase === whole_case.value;
  updateSelectedCount();
}

function updateSelectedCount() {
  const { whole_case } = getVerdictForm().elements;
  const checkedCount = getAlertCheckboxes().filter(({ checked }) => checked).length;
  const otherCount = whole_case?.checked ? Number(whole_case.dataset.count) : checkedCount;
  for (const element of queryAll("[data-selected-count]")) {
    // A verdict also covers the page's alert, which has no checkbox.
    element.textContent = otherCount ? ` ${(otherCount + 1).toLocaleString("en")}` : "";
  }
}

function showError(...children) {
  const notice = Object.assign(createElement("p", ...children), { className: "notice danger", role: "alert" });
  document.querySelector("#messages").replaceChildren(notice);
}

async function showRejection(response) {
  if (response.status === 401) {
    const link = Object.assign(createElement("a", "Sign in again"), { href: location.pathname + location.search });
    return showError("Not recorded: your sign-in has expired. Your draft is kept. ", link);
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("#messages")) {
    return showError(`Not recorded: ${page.querySelector("[role=alert]")?.textContent ?? response.statusText}`);
  }
  // The response is the current page of the form's alert. An undo may be on another alert.
  const isSameAlert = new URL(response.url).pathname === location.pathname;
  for (const region of page.querySelectorAll(isSameAlert ? "[data-region]" : "#messages")) {
    document.getElementById(region.id).replaceWith(region);
  }
  if (isSameAlert) restoreDraft();
}

// The server would reject a second submission as a conflict with the one in flight.
let isSubmitting = false;

async function submitForm(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const typedName = getVerdictForm()?.elements.analyst?.value;
  if (typedName) body.set("analyst", typedName);
  isSubmitting = true;
  try {
    const response = await fetch(form.action, { method: "POST", body });
    // Only a recorded form redirects, whether or not the next page loads.
    if (response.redirected) {
      if (body.has("verdict")) sessionStorage.removeItem(getDraftKey());
      if (body.has("comment")) {
        form.elements.note.value = "";
        saveDraft();
      }
      return location.assign(response.url);
    }
    await showRejection(response);
  } catch {
    showError("The console did not answer, so this may not be recorded. Your draft is kept: try again.");
  }
  isSubmitting = false;
  document.querySelector("#messages").scrollIntoView({ block: "nearest" });
}

document.addEventListener("submit", (event) => {
  if (!event.target.matches("form[method=post][action^='/alerts/']")) return;
  event.preventDefault();
  if (!isSubmitting) submitForm(event.target, event.submitter);
});

document.addEventListener("input", ({ target }) => {
  if (target.form?.id !== "verdict") return;
  if (target.name === "whole_case") {
    for (const checkbox of getAlertCheckboxes()) checkbox.checked = target.checked;
  } else if (target.name === "alert" && !target.checked) {
    target.form.elements.whole_case.checked = false;
  }
  saveDraft();
});

addEventListener("pageshow", () => {
  isSubmitting = false;
  if (getVerdictForm()) restoreDraft();
});
if (getVerdictForm()) restoreDraft();
