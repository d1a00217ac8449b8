// Keeps forms honest: the controls show what the page holds, a half-typed value is never sent, and a form is sent once.

// After Back, a browser would put the last choices into the controls of a page that was made for other choices.
document.addEventListener("DOMContentLoaded", () => {
  for (const form of document.querySelectorAll("#content form")) form.autocomplete = "off";
});
window.addEventListener("pageshow", ({ persisted }) => {
  if (persisted && !document.querySelector("[data-keeps-state]")) location.reload();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  // A browser sends a date that it cannot read, such as 31 February, as nothing, which would mean "no expiry".
  const unreadable = [...form.elements].find((control) => control.validity.badInput);
  if (unreadable) {
    event.preventDefault();
    unreadable.reportValidity();
  } else if (form.method === "post" && !form.matches("[data-view]") && !event.defaultPrevented) {
    // The buttons are not disabled, since a disabled one sends no value. Escape stops a page from loading.
    if (form.ariaBusy) event.preventDefault();
    form.ariaBusy = "true";
  }
});
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") for (const form of document.forms) form.ariaBusy = null;
});

// A form marked data-view chooses what the page shows. A choice from a menu applies at once. Text and dates apply with
// Enter or the Apply button, since a date input reports a change at each digit. Until then the page is dimmed.
function queryOf(form) {
  const chosen = [...new FormData(form)].filter(([name, value]) => value && name !== "csrfmiddlewaretoken");
  return new URLSearchParams(chosen);
}

function showPending(form) {
  const controls = [...form.querySelectorAll("input")];
  const isPending = controls.some((input) => input.validity.badInput || input.value !== input.defaultValue);
  document.body.classList.toggle("pending", isPending);
}

for (const type of ["input", "keyup"]) {
  document.addEventListener(type, ({ target }) => target.form?.matches("[data-view]") && showPending(target.form));
}

document.addEventListener("change", ({ target }) => {
  const form = target.form;
  if (!form?.matches("[data-view]")) return;
  const dependent = form.elements[target.dataset.clears];
  if (dependent) dependent.value = "";
  if (target.matches("select")) {
    document.body.classList.add("pending");
    form.requestSubmit();
  }
});

document.addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("[data-view]")) return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}, true);

// A download takes the choices that the controls show, even if they have not been applied.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-follows-view]");
  const form = document.querySelector("[data-view]");
  if (!link || !form) return;
  if (form.reportValidity()) link.search = queryOf(form);
  else event.preventDefault();
});
