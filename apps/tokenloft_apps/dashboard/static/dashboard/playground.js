// Sends each message to one or two models, each with its own history, and shows the replies as they stream in.

import { Attachments, thumbnail } from "./attachments.js";

function add(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

async function* chunksOf(response) {
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

class Pane {
  history = []; // the messages that the next request repeats
  asked = []; // for each exchange in the history, the number of its question in the chat
  isUneven = false; // whether a reply in the history was cut short, or came from another model
  lastModel = null;
  lastNumber = 0;

  constructor(element, emptyLabel) {
    this.model = element.querySelector("select");
    this.turns = element.querySelector(".turns");
    this.emptyLabel = emptyLabel;
  }

  // Keeps the chosen model if it is still offered. No other model silently takes its place.
  offer(models, wanted) {
    this.model.replaceChildren();
    const isOffered = models.some(({ name }) => name === wanted);
    if (this.model.required && !wanted) wanted = models[0]?.name;
    else if (!this.model.required || !isOffered) this.model.add(new Option(this.emptyLabel, ""));
    for (const label of new Set(models.map(({ group }) => group))) {
      const group = Object.assign(add(this.model, "optgroup", ""), { label });
      for (const { name } of models.filter((each) => each.group === label)) group.append(new Option(name, name, false, name === wanted));
    }
  }

  clear() {
    Object.assign(this, { history: [], asked: [], isUneven: false, lastModel: null, lastNumber: 0 });
    this.turns.replaceChildren();
  }

  // Returns whether any of a reply came.
  async ask({ url, payer, number, text, images, system, sampling, signal }) {
    const { history, asked, turns } = this;
    const model = this.model.value;
    if (number > this.lastNumber + 1) add(turns, "p", "mark", "This pane was not given the messages before this one.");
    if (history.length && model !== this.lastModel) {
      add(turns, "p", "mark", `Now ${model}, which is given the replies of ${this.lastModel} as its own.`);
      this.isUneven = true;
    }
    this.lastNumber = number;
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const question = { role: "user", content: images.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, question];
    const body = { model, messages, ...sampling, stream: true, stream_options: { include_usage: true } };
    const bubble = add(turns, "p", "user", text);
    if (images.length) add(bubble, "span", "thumbnails").append(...images.map(thumbnail));
    const turn = add(turns, "div", "assistant");
    const [reasoning, reply, footer] = [add(turn, "p", "reasoning"), add(turn, "p", "reply"), add(turn, "small", "", "…")];
    turns.scrollTop = turns.scrollHeight;

    const started = performance.now();
    const notes = [model];
    let isWhole = true;
    let requestId = null;
    try {
      const response = await fetch(url, { method: "POST", body: JSON.stringify(body), signal });
      requestId = response.headers.get("x-request-id");
      for await (const { choices, usage } of chunksOf(response)) {
        const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
        const { delta = {}, finish_reason, stop_reason } = choices[0] ?? {};
        reasoning.append(delta.reasoning_content ?? "");
        reply.append(delta.content ?? "");
        if (finish_reason === "length") notes.push(stop_reason === "insufficient_quota" ? "cut by a budget" : "cut at the token limit");
        if (usage) notes.push(`${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`, `${((performance.now() - started) / 1000).toFixed(1)} s`, `billed to ${payer}`);
        if (isAtEnd) turns.scrollTop = turns.scrollHeight;
      }
    } catch (error) {
      isWhole = false;
      if (signal.aborted) notes.push("stopped");
      else footer.before(add(turn, "p", "failure", error.message));
    }
    footer.textContent = notes.join(" · ");
    if (requestId) {
      footer.append(" · ");
      const href = `${composer.dataset.requestUrl}?${new URLSearchParams({ id: requestId })}`;
      Object.assign(add(footer, "a", "link", "details"), { href, target: "_blank" });
    }
    if (history !== this.history) return true; // a new chat has begun
    if (reply.textContent) {
      history.push(question, { role: "assistant", content: reply.textContent });
      asked.push(number);
      this.lastModel = model;
      this.isUneven ||= !isWhole;
      if (!isWhole) add(turn, "p", "mark", "This reply stays in the history as it is, unfinished.");
    } else {
      bubble.classList.add("dropped");
      add(turn, "p", "mark", `${reasoning.textContent ? "Only reasoning" : "No reply"} came, so this message is left out of this pane's history.`);
    }
    turns.scrollTop = turns.scrollHeight;
    return Boolean(reply.textContent);
  }
}

const composer = document.getElementById("composer");
if (composer) {
  const panes = [...document.querySelectorAll(".pane")].map((element, side) => new Pane(element, side ? "Compare with…" : "Choose a model…"));
  const { project, message, system, temperature, max_tokens, send, stop, clear } = composer.elements;
  const [obstacle, historiesDiffer] = ["obstacle", "histories-differ"].map((id) => document.getElementById(id));
  const attachments = new Attachments(composer, () => (message.required = !attachments.images.length));
  let running = null;
  let questions = 0;

  function offer({ models, obstacle: reason }, wanted = panes.map((pane) => pane.model.value)) {
    panes.forEach((pane, side) => pane.offer(models, wanted[side]));
    Object.assign(obstacle, { textContent: reason, hidden: !reason });
  }

  function showState() {
    const [left, right] = panes;
    const areUnlike = left.isUneven || right.isUneven || String(left.asked) !== String(right.asked);
    historiesDiffer.hidden = Boolean(running) || !right.model.value || !areUnlike;
    // Stop is a button of its own, so that the second click of a double click on Send does nothing.
    [send.disabled, project.disabled, stop.disabled] = [Boolean(running), Boolean(running), !running];
  }

  // Every request reads the project from this control, so the one that is shown is the one that pays.
  project.onchange = async () => {
    const chosen = project.value;
    history.replaceState(null, "", `?${new URLSearchParams({ project: chosen })}`);
    const answer = await fetch(`${composer.dataset.url}${chosen}/models`).then((reply) => reply.json()).catch(() => null);
    if (chosen === project.value) offer(answer ?? { models: [], obstacle: "This project's models could not be read. Reload the page." });
  };
  composer.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const text = message.value;
    [running, message.value] = [new AbortController(), ""];
    showState();
    const request = {
      url: `${composer.dataset.url}${project.value}/chat`,
      payer: project.selectedOptions[0].text,
      number: ++questions,
      text,
      system: system.value,
      sampling: { temperature: temperature.valueAsNumber, max_tokens: max_tokens.valueAsNumber || null },
      signal: running.signal,
    };
    await attachments.reading;
    const images = attachments.take();
    const answered = await Promise.all(panes.filter((pane) => pane.model.value).map((pane) => pane.ask({ ...request, images })));
    if (!answered.includes(true)) {
      message.value ||= text;
      attachments.show([...images, ...attachments.images]);
    }
    running = null;
    showState();
  };
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running && (message.value || attachments.images.length)) composer.requestSubmit();
  };
  // A reply can end between the two clicks of a double click, and the second would then send the message again.
  send.onclick = ({ detail }) => detail < 2;
  stop.onclick = () => running?.abort();
  clear.onclick = () => {
    running?.abort();
    questions = 0;
    for (const pane of panes) pane.clear();
    showState();
  };
  for (const pane of panes) pane.model.onchange = showState;
  offer(JSON.parse(document.getElementById("offer").textContent), ["model", "compare"].map((name) => new URLSearchParams(location.search).get(name)));
}
