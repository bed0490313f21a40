// A thread's events grouped for the timeline: steps with their tasks, and single events between.

/**
 * Returns blocks in reading order, a subgraph's under the step that called it. A block is either
 * `{event}` or `{step, plan, tasks, barrier}`. A step that a pause splits has a block for each part.
 */
function groupSteps(events) {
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
  // A task's `events` are those to show, and `all` stays whole under a filter.
  const taskIn = (step, id, node, sentBy) => {
    const all = [];
    if (!step.tasks.has(id)) step.tasks.set(id, { id, node, sentBy, events: all, all });
    return step.tasks.get(id);
  };

  for (const event of events) {
    if (event.kind === "step_planned") {
      const step = Object.assign(startStep(event), { plan: event });
      for (const { id, node, sent } of event.tasks) taskIn(step, id, node, sent >= 0 && event);
    } else if (event.task) {
      const step = open.get(event.ns) ?? startStep(event);
      taskIn(step, event.task, event.node, event.log.data.events[event.plan]).all.push(event);
    } else if (closesStep(event) && open.has(event.ns)) {
      open.get(event.ns).barrier = event;
      open.delete(event.ns);
    } else {
      if (event.caller) {
        homes.set(event.ns, nestUnder(open.get(event.caller[0]), home(event.caller[0])));
        // A subgraph's declaration has no namespace, and would come after all that the step did.
        if (event.before.kind === "graph_declared" && top.at(-1).event === event.before)
          home(event.ns).push({ ...top.pop(), ns: event.ns });
      }
      if (event.kind === "branched" || (event.kind === "run_started" && !event.ns)) {
        open.clear();
        homes.clear();
      } else if (event.kind === "run_started") open.delete(event.ns);
      add(event, { event });
    }
  }
  return [...flatten(top)];
}

/** The blocks with only these events left in them. */
function narrowSteps(blocks, events) {
  const kept = new Set(events);
  return blocks.flatMap((block) => {
    if (block.event) return kept.has(block.event) ? [block] : [];
    const tasks = [...block.tasks]
      .map(([id, task]) => [id, { ...task, events: task.events.filter((one) => kept.has(one)) }])
      .filter(([, task]) => task.events.length);
    const plan = kept.has(block.plan) ? [{ event: block.plan, ns: block.ns }] : [];
    return tasks.length ? [...plan, { ...block, plan: undefined, tasks: new Map(tasks) }] : plan;
  });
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
  const ended = task.all.filter(
    (event) => event.kind === "task_wrote" || event.kind === "task_failed",
  );
  return ended.length ? ended.reduce((sum, event) => sum + event.ms, 0) : undefined;
}
