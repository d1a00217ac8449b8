// Sends each message to one or two models, each with its own history, and shows the replies as they stream in.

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
  history = [];

  constructor(element) {
    this.model = element.querySelector("select");
    this.turns = element.querySelector(".turns");
  }

  clear() {
    this.history = [];
    this.turns.replaceChildren();
  }

  // Returns whether any of a reply came.
  async ask(url, content, { system, ...sampling }, signal) {
    const { history, turns } = this;
    const question = { role: "user", content };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, question];
    const body = { model: this.model.value, messages, ...sampling, stream: true, stream_options: { include_usage: true } };
    add(turns, "p", "user", content);
    const turn = add(turns, "div", "assistant");
    const [reasoning, reply, footer] = [add(turn, "p", "reasoning"), add(turn, "p", "reply"), add(turn, "small", "", "…")];
    turns.scrollTop = turns.scrollHeight;

    const started = performance.now();
    const notes = [body.model];
    try {
      for await (const { choices, usage } of chunksOf(await fetch(url, { method: "POST", body: JSON.stringify(body), signal }))) {
        const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
        const { delta = {}, finish_reason } = choices[0] ?? {};
        reasoning.append(delta.reasoning_content ?? "");
        reply.append(delta.content ?? "");
        if (finish_reason === "length") notes.push("cut at a limit");
        if (usage) notes.push(`${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`, `${((performance.now() - started) / 1000).toFixed(1)} s`);
        if (isAtEnd) turns.scrollTop = turns.scrollHeight;
      }
    } catch (error) {
      if (signal.aborted) notes.push("stopped");
      else footer.before(add(turn, "p", "failure", error.message));
    }
    footer.textContent = notes.join(" · ");
    if (reply.textContent) history.push(question, { role: "assistant", content: reply.textContent });
    return Boolean(reply.textContent);
  }
}

const composer = document.getElementById("composer");
if (composer) {
  const panes = [...document.querySelectorAll(".pane")].map((element) => new Pane(element));
  const { message, system, temperature, max_tokens, send, stop, clear } = composer.elements;
  let running = null;

  composer.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const text = message.value;
    const settings = { system: system.value, temperature: temperature.valueAsNumber, max_tokens: max_tokens.valueAsNumber || null };
    [running, message.value, send.hidden, stop.hidden] = [new AbortController(), "", true, false];
    const chosen = panes.filter((pane) => pane.model.value);
    const answered = await Promise.all(chosen.map((pane) => pane.ask(composer.dataset.url, text, settings, running.signal)));
    if (!answered.includes(true)) message.value ||= text;
    [running, send.hidden, stop.hidden] = [null, false, true];
  };
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  };
  stop.onclick = () => running?.abort();
  clear.onclick = () => {
    running?.abort();
    for (const pane of panes) pane.clear();
  };
}
