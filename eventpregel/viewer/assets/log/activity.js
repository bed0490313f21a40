// Which nodes are active at an event, and by which edges they were reached.

// When a node has several tasks, it shows the first of these that any of them is in.
const PHASES = ["failed", "waiting", "retrying", "running", "done"];

function phaseAfter(event) {
  if (event.kind === "task_wrote") return "done";
  if (event.kind === "task_failed") return event.overcome ? "retrying" : "failed";
  return event.kind === "interrupt_raised" ? "waiting" : "running";
}

/** The tasks of the root's latest step as of `event`, with those of their subgraphs' latest. */
function activeTasks(event) {
  const phases = new Map();
  const note = (task, phase) => phases.has(task) || phases.set(task, phase);
  const planned = new Set();
  const tasks = [];
  for (const past of lineage(event)) {
    if (planned.has(past.ns)) continue;
    if (past.task) note(past.task, phaseAfter(past));
    if (past.kind === "writes_rejected") past.tasks.forEach((task) => note(task, "failed"));
    for (const node of past.breakpoint === "before" ? past.nodes : []) {
      tasks.push({ path: nodePath(past.ns), node, triggers: [], phase: "waiting" });
    }
    if (isBarrier(past)) past.cancelled?.forEach((task) => note(task, "cancelled"));
    if (past.kind === "step_planned") {
      const path = nodePath(past.ns);
      for (const { id, node, triggers } of past.tasks) {
        tasks.push({ path, node, triggers, phase: phases.get(id) ?? "running" });
      }
    }
    if (past.kind === "step_planned" || (past.kind === "run_started" && past.mode === "input")) {
      if (!past.ns) break;
      planned.add(past.ns);
    }
  }
  return tasks.filter((task) => task.phase !== "cancelled");
}

/** By the ids of the drawing: each active node's phase and task counts, and the edges taken. */
function activity(event) {
  const nodes = new Map();
  const edges = new Set();
  for (const { path, node, triggers, phase } of activeTasks(event)) {
    const id = [...path, node].join(":");
    const entry = nodes.get(id) ?? { phase, tasks: 0, done: 0 };
    if (PHASES.indexOf(phase) < PHASES.indexOf(entry.phase)) entry.phase = phase;
    entry.tasks++;
    entry.done += phase === "done";
    nodes.set(id, entry);
    for (const [via, source] of triggers) {
      edges.add(edgeKey(via === "channel" ? "" : [...path, source].join(":"), id));
    }
  }
  for (const [id, { phase }] of nodes) {
    // A task that runs a subgraph waits when anything in it does.
    for (let group = groupOf(id); phase === "waiting" && nodes.has(group); group = groupOf(group)) {
      if (nodes.get(group).phase === "running") nodes.get(group).phase = phase;
    }
  }
  if (event.kind === "run_ended" && event.status === "done") {
    nodes.set([...nodePath(event.ns), END].join(":"), { phase: "done", tasks: 1, done: 1 });
  }
  return { nodes, edges };
}

const groupOf = (id) => id.split(":").slice(0, -1).join(":");
const edgeKey = (source, target) => JSON.stringify([source, target]);
