// What frames a thread: its name and status, the verdict on the chain, and the tree of branches.

const VIEW_TITLES = {
  overview: "Threads",
  inbox: "Inbox",
  compare: "Side by side",
  missing: "Not found",
};

function showVerdict({ problems, written, events, threads, isLive }) {
  const button = byId("verdict");
  button.className = `pill ${problems.length ? "bad" : "good"}`;
  button.textContent = problems.length
    ? `✕ Chain broken: ${count(problems.length, "problem")}`
    : "✓ Chain verified";
  const scope = `${count(events, "event")} in ${count(threads, "thread")}`;
  const [when, doubt] = isLive
    ? ["the thread was opened", "This is the server's word"]
    : ["this file was written", "This file is a copy that anyone can edit"];
  fill(
    byId("verification"),
    h("h2", problems.length ? "Verification failed" : "Verification passed"),
    h(
      "p",
      `The hash chain and snapshots were checked when ${when}, at ${clock(written)}. That covered ${scope}.`,
    ),
    problems.map((problem) => h("p.bad", problem)),
    h(
      "p.dim",
      `Without a seal, a cut tail or a chain rewritten from the start goes unnoticed. ${doubt}: for proof, run `,
      h("code", "eventpregel verify"),
      " on the log.",
    ),
  );
}

function statusPill(element, event) {
  const status = statusAt(event);
  element.className = `pill ${STATUS_TONES[status] ?? "plain"}`;
  return fill(element, status);
}

class Header {
  constructor(app, about) {
    Object.assign(this, { app, about });
    byId("thread").onchange = ({ target }) => app.switchThread({ thread: target.value });
    byId("home").onclick = () => app.visit({ view: "threads", ...app.overview.query });
    fill(byId("source"), about.name).title = about.name ?? "";
    if (about.problems) showVerdict(about);
    const dark = matchMedia("(prefers-color-scheme: dark)");
    const { dataset } = document.documentElement;
    dark.onchange = () => app.scrubber.paint();
    byId("theme").onclick = () => {
      dataset.theme = (dataset.theme ? dataset.theme === "dark" : dark.matches) ? "light" : "dark";
      app.scrubber.paint();
    };
  }

  /** For the views that are not about one thread. */
  showView(view) {
    this.branch = undefined;
    this.#entitle(VIEW_TITLES[view]);
    byId("fault").hidden = byId("place").hidden = true;
  }

  show(event, thread) {
    const { branch } = event.thread === thread ? event : thread.events[0];
    if (branch === this.branch) return;
    this.branch = branch;
    this.#entitle(thread.id);
    if (thread.log !== this.log) {
      this.log = thread.log;
      fill(
        byId("thread"),
        [...this.log.threads.values()].map(({ id }) => option(id)),
      );
    }
    byId("place").hidden = false;
    byId("thread").value = byId("thread").title = thread.id;
    statusPill(byId("status"), thread.events.at(-1));
    byId("experiment").hidden = !thread.experiment;
    fill(byId("fault"), thread.error).hidden = thread.status !== "damaged";
    const focused = byId("branches").contains(document.activeElement);
    fill(
      byId("branches"),
      relatives(branch).map(([other, depth]) => this.#branch(other, depth)),
    );
    if (focused) byId("branches").querySelector("[aria-current] button").focus();
  }

  #entitle(subject) {
    document.title = [subject, this.about.name, "eventpregel"]
      .filter(Boolean)
      .map(isolate)
      .join(" · ");
  }

  #branch(branch, depth) {
    const isCurrent = branch === this.branch;
    const from = branch.parent && h("span.dim", ` @${branch.first.before.offset}`);
    const title = branch.parent
      ? `${branch.name}, from ${placeOf(branch.first.before)}`
      : branch.name;
    const item = h(
      depth ? "li.fork" : "li",
      { ariaCurrent: isCurrent ? "true" : null },
      h(
        "button.name",
        { title, onclick: () => this.app.switchThread(addressOf(branch.last)) },
        branch.name,
        from,
      ),
      !isCurrent &&
        h(
          "button.link",
          {
            onclick: () => this.app.compare(this.branch.last, branch.last),
            ariaLabel: `Compare with ${branch.name}`,
          },
          "compare",
        ),
      statusPill(h("span"), branch.last),
    );
    return styled(item, { "--depth": Math.min(depth, 6) });
  }
}
