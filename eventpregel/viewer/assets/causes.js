// Why a key has its value: who wrote it, what that task used and what triggered it, back to the input.

const isIntent = (event) =>
  event.kind === "state_edited" ||
  (event.kind === "run_started" && (event.mode === "input" || Boolean(event.routes || named(event, "write").length || named(event, "send").length)));

/** The events whose writes to `key` a barrier applied. */
function writersOf(barrier, key) {
  if (!closesStep(barrier) && barrier.source !== "partial") {
    return [findBack(barrier, (event) => event.ns === barrier.ns && isIntent(event))];
  }
  const writers = [];
  const seen = new Set();
  for (const event of history(barrier.before)) {
    if (event.ns !== barrier.ns) continue;
    if (closesStep(event) || event.source === "partial" || event.source === "input") break;
    if (isBarrier(event)) event.cancelled?.forEach((task) => seen.add(task));
    if (event.kind === "writes_rejected") event.tasks.forEach((task) => seen.add(task));
    if (event.kind === "task_wrote" && !seen.has(event.task) && !event.to_parent) {
      if (named(event, "write").includes(key)) writers.push(event);
    }
  }
  return writers.reverse();
}

/** A finished task's earlier events, those of its subgraphs included, and its triggers. */
function workOf(wrote) {
  const inside = `${wrote.node}:${wrote.task}`;
  const used = [];
  let plan;
  for (const event of history(wrote.before)) {
    if (event.ns === wrote.ns && closesStep(event)) break;
    if (event.ns === wrote.ns && event.kind === "step_planned") {
      const planned = event.tasks.find(([id]) => id === wrote.task);
      if (!planned) break;
      plan ??= { event, triggers: planned[2] };
    } else if (event.task === wrote.task || event.ns.includes(inside)) {
      if (isEvidence(event)) used.push(event);
    }
  }
  return { used: used.reverse(), plan };
}

const isEvidence = (event) =>
  ["effect_finished", "interrupt_answered", "task_failed"].includes(event.kind) ||
  (event.kind === "interrupt_raised" && !event.breakpoint);

/** The events behind one trigger of a planned task. */
function triggeredBy(plan, [via, source, origin]) {
  const find = (test) => findBack(plan, (event) => event.ns === plan.ns && test(event));
  if (via === "channel") return wokenBy(find, source);
  if (!origin) return [find(isIntent)];
  const made = (event) => event.kind === "task_wrote" && event.task === origin;
  return [find((event) => made(event) || event.authors?.some(([task]) => task === origin))];
}

/** A join is filled over several barriers; any other channel wakes a node by its last change. */
function wokenBy(find, channel) {
  const changes = (event) => isBarrier(event) && event.keys.includes(channel);
  const wakes = (event) => event.woke?.some(([, by]) => by === channel);
  const last = find(changes);
  if (!last) return [];
  const writers = writersOf(last, channel);
  for (const event of channel.startsWith("join:") ? history(last.before) : []) {
    if (event.ns !== last.ns || !changes(event)) continue;
    if (wakes(event)) break;
    writers.push(...writersOf(event, channel));
  }
  return writers;
}

/** The links of the chain, newest first. Lazy, since a long loop has thousands. */
function* causes(barrier, key) {
  const pending = writersOf(barrier, key).filter(Boolean);
  const seen = new Set(pending);
  const direct = new Set(pending);
  const position = (event) => event.thread.first + event.offset;
  while (pending.length) {
    const event = pending.sort((a, b) => position(a) - position(b)).pop();
    const { used = [], plan } = event.kind === "task_wrote" ? workOf(event) : {};
    const triggers = plan?.triggers ?? [];
    yield { event, wrote: direct.has(event), used, triggers };
    const earlier = triggers.flatMap((trigger) => triggeredBy(plan.event, trigger));
    for (const cause of event.caller ? callerCauses(event) : earlier) {
      if (cause && !seen.has(cause)) pending.push(cause);
      seen.add(cause);
    }
  }
}

/** A subgraph's input comes from the task that called it, so the chain goes on from its triggers. */
function callerCauses(started) {
  const [ns, task] = started.caller;
  const { plan } = workOf({ ns, task, node: "", before: started.before });
  return plan?.triggers.flatMap((trigger) => triggeredBy(plan.event, trigger)) ?? [];
}
