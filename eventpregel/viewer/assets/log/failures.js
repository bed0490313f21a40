// Which failures a run overcame, and which ended it.

const isFailure = (event) =>
  event.kind === "task_failed" ||
  event.kind === "writes_rejected" ||
  event.outcome === "raised" ||
  (event.kind === "run_ended" && event.status === "failed");

/**
 * Marks as `overcome` each failure after which its task, or one that it ran inside, was retried,
 * handled or finished. Gives each run that failed its `culprits`: the failures that ended it.
 */
function judgeFailures(events) {
  const callers = new Map(); // by namespace: the namespace and task that run it
  const within = new Map(); // by task: its failures and those of its subgraphs, not yet overcome
  let standing = [];
  for (const event of events) {
    if (event.kind === "branched" || (event.before?.culprits && !event.before.ns)) {
      within.clear();
      standing = [];
    }
    if (event.caller) callers.set(event.ns, event.caller);
    if (event.kind === "run_ended" && event.status === "failed")
      event.culprits = standing.filter(
        (one) => !one.overcome && (!event.ns || one.ns === event.ns),
      );
    if (event.then === "raise" || event.kind === "writes_rejected") standing.push(event);
    let place = isFailure(event) && [event.ns, event.task];
    for (; place; place = callers.get(place[0])) {
      if (!within.has(place[1])) within.set(place[1], []);
      within.get(place[1]).push(event);
    }
    if (event.kind === "task_wrote" || (event.kind === "task_failed" && event.then !== "raise")) {
      for (const failure of within.get(event.task) ?? []) failure.overcome = true;
      within.delete(event.task);
    }
  }
}
