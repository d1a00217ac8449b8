// What every page needs: filters, copy buttons, upload checks and the live figures.

const FORBIDDEN = 4403;
const RETRY_MILLISECONDS = 3000;

// A date input reports a change at each digit of a year that is being typed.
const isHalfTyped = (input) => input.type === "date" && input.value.startsWith("0");

document.addEventListener("change", ({ target }) => {
  if (isHalfTyped(target)) return;
  if (target.matches("[data-go]")) {
    location.search = target.value;
  } else if (target.matches("[data-parameter]")) {
    const query = new URLSearchParams(location.search);
    query.delete("p");
    query.delete(target.dataset.parameter);
    if (target.value) query.set(target.dataset.parameter, target.value);
    location.search = query;
  } else if (target.matches("#view *")) {
    target.form.submit();
  } else if (target.matches("[data-max-bytes]")) {
    const bytes = [...target.files].reduce((sum, file) => sum + file.size, 0);
    const limit = Number(target.dataset.maxBytes);
    const advice = `These files exceed the limit of ${limit.toLocaleString()} bytes. Leave out optimizer state and checkpoints.`;
    target.setCustomValidity(bytes > limit ? advice : "");
    target.reportValidity();
  }
});

// An upload takes a while, and a second click would send it again.
document.addEventListener("submit", ({ target, submitter }) => {
  if (!target.matches("form.card")) return;
  submitter.disabled = true;
  window.addEventListener("pageshow", () => (submitter.disabled = false));
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const source = document.getElementById(target.dataset.copy);
  getSelection().selectAllChildren(source);
  // Browsers keep the clipboard's API from pages that come over plain HTTP from another machine.
  if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
  else document.execCommand("copy");
  target.textContent = "Copied";
});

function showConnection(isLive) {
  document.body.classList.toggle("out-of-date", !isLive);
  const badge = document.getElementById("connection");
  if (badge) Object.assign(badge, { textContent: isLive ? "live" : "not connected", className: `badge ${isLive ? "good" : "bad"}` });
}

function followServer(shown = {}) {
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}/admin/live`);
  socket.onmessage = ({ data }) => {
    const fragments = JSON.parse(data);
    for (const element of document.querySelectorAll("[data-live]")) {
      const name = element.dataset.live;
      // Only on a change, so that a reason can be selected and copied. The server has escaped all text.
      if (fragments[name] !== shown[name]) element.innerHTML = fragments[name] ?? "";
    }
    shown = fragments;
    showConnection(true);
  };
  socket.onclose = ({ code }) => {
    showConnection(false);
    if (code !== FORBIDDEN) setTimeout(followServer, RETRY_MILLISECONDS, shown);
  };
}

document.addEventListener("DOMContentLoaded", () => {
  if (document.querySelector("[data-live]")) followServer();
  // Without this mark, Unfold writes a chosen file's name into the nearest text field.
  for (const input of document.querySelectorAll("[data-max-bytes]")) input.hasChangeListener = true;
  // Or reloading would send the form again, and make another key.
  const once = document.querySelector("[data-shown-once]");
  if (once) history.replaceState(null, "", once.dataset.shownOnce);
});
