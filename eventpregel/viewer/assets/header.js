// What frames a thread: its name and status, the verdict on the chain, and the tree of branches.

function showVerdict({ problems, written, events, threads }) {
  const button = byId("verdict");
  button.classList.add(problems.length ? "bad" : "good");
  button.textContent = problems.length
    ? `✕ Chain broken: ${count(problems.length, "problem")}`
    : "✓ Chain verified";
  const scope = `${count(events.length, "event")} in ${count(threads.length, "thread")}`;
  fill(
    byId("verification"),
    h("h2", problems.length ? "Verification failed" : "Verification passed"),
    h(
      "p",
      `The hash chain and snapshots were checked when this file was written, at ${clock(written)}. It shows ${scope}.`,
    ),
    problems.map((problem) => h("p.bad", problem)),
    h(
      "p.dim",
      "Without a seal, a cut tail or a chain rewritten from the start goes unnoticed. This file is a copy that anyone can edit: for proof, run ",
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
  constructor(log, { go, compare, onTheme }) {
    Object.assign(this, { log, go, compare });
    const choice = ({ name, count: events }) => Object.assign(option(name), { disabled: !events });
    const select = fill(byId("thread"), [...log.threads.values()].map(choice));
    select.onchange = () => go(log.threads.get(select.value).events.at(-1));
    byId("source").textContent = log.data.source ?? "";
    showVerdict(log.data);
    const dark = matchMedia("(prefers-color-scheme: dark)");
    const { dataset } = document.documentElement;
    dark.onchange = onTheme;
    byId("theme").onclick = () => {
      dataset.theme = (dataset.theme ? dataset.theme === "dark" : dark.matches) ? "light" : "dark";
      onTheme();
    };
  }

  show({ thread, branch }) {
    if (branch === this.branch) return;
    this.branch = branch;
    document.title = [thread.name, this.log.data.source, "eventpregel"].filter(Boolean).join(" · ");
    byId("thread").value = thread.name;
    statusPill(byId("status"), thread.events.at(-1));
    byId("experiment").hidden = !thread.experiment;
    fill(byId("fault"), thread.fault).hidden = !thread.fault;
    const focused = byId("branches").contains(document.activeElement);
    fill(
      byId("branches"),
      relatives(branch).map(([other, depth]) => this.#branch(other, depth)),
    );
    if (focused) byId("branches").querySelector("[aria-current] button").focus();
  }

  #branch(branch, depth) {
    const isCurrent = branch === this.branch;
    const from = branch.parent && h("span.dim", ` @${branch.first.before.offset}`);
    const title = branch.parent
      ? `${branch.name}, from ${placeOf(branch.first.before)}`
      : branch.name;
    const item = h(
      depth ? "li.child" : "li",
      { ariaCurrent: isCurrent ? "true" : null },
      h("button.name", { title, onclick: () => this.go(branch.last) }, branch.name, from),
      !isCurrent &&
        h(
          "button.link",
          {
            onclick: () => this.compare(this.branch, branch),
            ariaLabel: `Compare with ${branch.name}`,
          },
          "compare",
        ),
      statusPill(h("span"), branch.last),
    );
    return styled(item, { "--depth": Math.min(depth, 6) });
  }
}
