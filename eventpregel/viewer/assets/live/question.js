// One question: what is asked, the form, what became of the answer, and why it was asked.

const OUTCOMES = {
  pending: ["plain", "Your answer is logged, and its run waits for its turn."],
  running: ["plain", "Your answer is logged, and the run is going on."],
  done: ["good", "Your answer is logged, and the run has finished."],
  paused: ["good", "Your answer is logged, and the run has paused again."],
  cancelled: ["warn", "The run of your answer was cancelled."],
  failed: ["bad", "The run of your answer failed."],
};

class QuestionView {
  #top = h("section");
  #outcome = h(".outcome", { role: "status" });
  #why = h("section.causes");
  #controls;
  #run; // that of the reader's own answer
  #refusal; // of that answer
  #isSending = false;
  #requests = 0;

  constructor(inbox, thread, id) {
    Object.assign(this, { inbox, app: inbox.app, thread, id });
    const bar = h(
      ".bar",
      inbox.link("a.narrow", undefined, "‹ Inbox"),
      h("b", { title: thread }, thread),
      h("span.spacer"),
      this.app.link("a", { thread }, "Open the timeline"),
    );
    this.element = [bar, h(".scrolling", this.#top, this.#outcome, this.#why)];
  }

  async refresh() {
    if (this.#isSending) return;
    const request = ++this.#requests;
    const { thread, id } = this;
    const now = await ask("question", { thread, id, run: this.#run }).catch((error) => {
      if (![404, 422].includes(error.status)) throw error;
      return { problem: error.message };
    });
    if (request !== this.#requests) return;
    const isNew = now.question && !this.#controls;
    if (isNew) this.#show(now.question);
    this.#report(now);
    if (isNew) await this.#explain();
  }

  #show({ node, ns, isExperiment, ...question }) {
    for (const key of ["value", "plain", "schema"]) question[key] = parseTree(question[key]);
    let { asked, field } = formFor(question);
    const { answers, caller } = this.app.about;
    const holder = h("", field.element);
    const asJson = h("button.link", { type: "button" }, "Write JSON instead");
    asJson.onclick = () => {
      field = jsonField(form.checkValidity() ? field.read() : undefined);
      field.element.ariaLabel = "The answer, as JSON";
      fill(holder, !asked && h(".entry", showValue(question.value)), field.element);
      asJson.remove();
      field.element.focus();
    };
    const isJson = field.element?.querySelector(":scope > .json");
    const send = [h("button.primary", `Answer as ${isolate(caller)}`), !isJson && asJson];
    const cannot = this.app.about.source ? "This page only reads." : "You may not answer.";
    this.#controls = h("fieldset", holder, h(".options.send", answers ? send : h("p.dim", cannot)));
    const onsubmit = (submit) => (submit.preventDefault(), this.#send(field.read()));
    const form = h("form", { onsubmit }, this.#controls);
    fill(
      this.#top,
      h(
        ".heading.ask",
        h("span.sign", { ariaHidden: "true" }, "?"),
        h("h2", `${[...nodePath(ns), node].map(nodeName).join(" › ")} asks`),
        isExperiment && h("span.pill.edit", "experiment"),
        h("code.dim", { title: "The question's id" }, this.id),
      ),
      asked,
      form,
    );
  }

  async #send(answer) {
    const body = new Map(Object.entries({ thread: this.thread, id: this.id, answer }));
    this.#requests++;
    this.#isSending = true;
    this.#lock(true);
    this.#run = this.#refusal = undefined;
    try {
      this.#run = (await ask("answer", spellTree(body))).run;
    } catch (error) {
      // With no reply from the server itself, it may have logged the answer all the same.
      const isRefused = error.status >= 400 && error.status < 500;
      const what = isRefused ? "Your answer was refused." : "Your answer may not have arrived.";
      this.#refusal = `${what} ${error.message}`;
      this.#report({ question: true });
    }
    this.#isSending = false;
    await this.app.attempt(() => this.inbox.refresh());
    this.#outcome.scrollIntoView({ block: "nearest" });
  }

  /** Buttons that only show more of a value stay usable. */
  #lock(isLocked) {
    for (const control of this.#controls?.elements ?? [])
      control.disabled = isLocked && !control.matches("fieldset, .more");
  }

  #report({ question, other, run, problem }) {
    const isUnderWay = ["pending", "running"].includes(run?.status);
    const isOpen = Boolean(question) && !isUnderWay;
    this.#lock(!isOpen || !this.app.about.answers);
    const closed = "This question is no longer open: it was answered, replaced or dropped.";
    const notes = [
      this.#refusal && ["bad", this.#refusal],
      run && OUTCOMES[run.status],
      run?.error && ["bad", run.error],
      run && isOpen && ["ask", "The question is open again."],
      !run && !question && ["warn", problem ?? closed],
    ].filter(Boolean);
    const isElsewhere = ({ thread, id }) => thread !== this.thread || id !== this.id;
    const next = other ? { thread: this.thread, id: other } : this.inbox.rows.find(isElsewhere);
    const onward = !isOpen && next;
    const text = JSON.stringify([notes, onward]);
    if (text === this.reported) return;
    this.reported = text;
    fill(
      this.#outcome,
      notes.map(([tone, note]) => h(`p.${tone}`, note)),
      onward && this.inbox.link("a", next, other ? "This thread's next question" : "Next question"),
    );
  }

  async #explain() {
    const title = (text) => h(".bar", h("h2", text));
    const heading = title("Why it is asked");
    fill(this.#why, heading, h("p.dim", "Reading the thread…"));
    const thread = await this.app.source.thread(this.thread).catch((error) => error);
    const asked = findQuestion(thread?.events?.at(-1), this.id);
    if (!asked) {
      const why = thread?.message ?? "The event that asked is not in this thread's timeline.";
      return fill(this.#why, heading, h("p.dim", why));
    }
    const go = (event, more) => this.app.visit({ ...addressOf(event, thread), ...more });
    const line = (event) =>
      standFor(event, eventLine(event, { where: true, home: thread, tag: "button" }), go);
    const written = ({ event }) =>
      stateKeys(named(event, "write"))
        .slice(0, FEW)
        .map((key) => `${isolate(key)}: ${preview(valueIn(event, "write", key))}`);
    fill(
      this.#why,
      heading,
      showChain(causesOfQuestion(asked), line, written),
      title("State when it was asked"),
      showState(asked, asked.ns, false, (why, ns) => go(asked, { why, "why-ns": ns })),
    );
  }
}
