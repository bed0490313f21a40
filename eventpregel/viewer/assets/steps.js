// A thread's events grouped for the timeline: steps with their tasks, and single events between.

/**
 * Returns blocks in reading order, a subgraph's under the step that called it. A block is either
 * `{event}` or `{step, plan, tasks, barrier}`. A step that a pause splits has a block for each part.
 */
function groupSteps(thread) {
  const top = [];
  const open = new Map(); // by namespace: the step that is taking events
  const homes = new Map([["", top]]); // by namespace: the list that its blocks join
  const home = (ns) => homes.get(ns) ?? top;
  const add = (event, block) => {
    Object.assign(block, { ns: event.ns, first: event });
    home(event.ns).push(block);
    return block;
  };
  const startStep = (event) => {
    open.set(event.ns, add(event, { step: event.step, tasks: new Map(), inner: [] }));
    return open.get(event.ns);
  };
  const taskIn = (step, id, node) => {
    if (!step.tasks.has(id)) step.tasks.set(id, { node, events: [] });
    return step.tasks.get(id);
  };

  for (const event of thread.events) {
    if (event.kind === "step_planned") {
      const step = Object.assign(startStep(event), { plan: event });
      const sent = sendsOf(event);
      for (const { id, node } of event.tasks) taskIn(step, id, node).sent = sent.get(id);
    } else if (event.task) {
      taskIn(open.get(event.ns) ?? startStep(event), event.task, event.node).events.push(event);
    } else if (closesStep(event) && open.has(event.ns)) {
      open.get(event.ns).barrier = event;
      open.delete(event.ns);
    } else {
      if (event.caller)
        homes.set(event.ns, nestUnder(open.get(event.caller[0]), home(event.caller[0])));
      if (event.kind === "branched" || (event.kind === "run_started" && !event.ns)) {
        open.clear();
        homes.clear();
      } else if (event.kind === "run_started") open.delete(event.ns);
      add(event, { event });
    }
  }
  return [...flatten(top)];
}

/** For each task of a plan that a task's Send made, the number of the value sent. */
function sendsOf(plan) {
  const pushed = plan.tasks.filter(({ triggers: [[, , origin, isSend]] }) => isSend && origin);
  const sent = new Map();
  if (!pushed.length) return sent;
  const waiting = Map.groupBy(pushed, (task) => task.triggers[0][2]);
  let barriers = 0;
  for (const event of lineage(plan)) {
    if (!waiting.size || (barriers += event.ns === plan.ns && closesStep(event)) > 1) break;
    if (event.kind !== "task_wrote" || !waiting.has(event.task)) continue;
    const sends = event.values.filter(([role]) => role === "send");
    const tasks = waiting.get(event.task);
    if (sends.length === tasks.length) tasks.forEach(({ id }, at) => sent.set(id, sends[at][2]));
    waiting.delete(event.task);
  }
  return sent;
}

function nestUnder(step, otherwise) {
  const blocks = [];
  (step?.inner ?? otherwise).push(blocks);
  return blocks;
}

function* flatten(blocks) {
  for (const block of blocks) {
    if (Array.isArray(block)) {
      yield* flatten(block);
      continue;
    }
    yield block;
    if (block.inner?.length) yield* flatten(block.inner);
    if (block.barrier) yield { event: block.barrier, ns: block.ns, closing: true };
  }
}

/** The time that a task's attempts took, in milliseconds, if any has ended. */
function timeTaken(task) {
  const ended = task.events.filter(
    (event) => event.kind === "task_wrote" || event.kind === "task_failed",
  );
  return ended.length ? ended.reduce((sum, event) => sum + event.ms, 0) : undefined;
}
