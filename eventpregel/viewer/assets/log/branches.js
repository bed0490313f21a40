// The tree of branches. A branch is a run of one thread's events, up to its next `branched`.

/** Gives each event its `branch`, and returns the branches of all threads. */
function growBranches(log) {
  const branches = [];
  for (const thread of log.threads.values()) {
    let branch;
    let number = 0;
    for (const event of thread.events) {
      if (!branch || event.kind === "branched") {
        const name = number++ ? `${thread.name} (${number})` : thread.name;
        const parent = event.before?.branch;
        branch = { name, first: event, parent, children: [] };
        branch.root = parent?.root ?? branch;
        parent?.children.push(branch);
        branches.push(branch);
      }
      branch.last = event;
      event.branch = branch;
    }
  }
  return branches;
}

/** The branches related to this one, each before its children, with their depths. */
const relatives = (branch) => depthFirst(branch.root, (each) => each.children);

/** A loop, since forks of forks may go to any depth. */
function depthFirst(root, childrenOf) {
  const found = [];
  const pending = [[root, 0]];
  while (pending.length) {
    const [next, depth] = pending.pop();
    found.push([next, depth]);
    for (const child of childrenOf(next).toReversed()) pending.push([child, depth + 1]);
  }
  return found;
}

/** The last event that two lines share, if any, and the events of each after it. */
function parting(a, b) {
  const ofA = new Set(lineage(a));
  const shared = findBack(b, (event) => ofA.has(event));
  const since = (tip) => {
    const events = [];
    for (let event = tip; event !== shared; event = event.before) events.push(event);
    return events.reverse();
  };
  return { shared, sides: [since(a), since(b)] };
}
