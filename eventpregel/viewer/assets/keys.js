// The keyboard.

function listenForKeys(app) {
  addEventListener("keydown", (press) => {
    const isTaken = press.ctrlKey || press.metaKey || press.altKey || press.defaultPrevented;
    const action = !isTaken && !document.querySelector(":popover-open") && actionFor(app, press);
    if (!action) return;
    press.preventDefault();
    action();
  });
}

function actionFor(app, { key, shiftKey, target }) {
  const { timeline, overview } = app;
  if (target.id === "search") {
    return {
      Enter: () => timeline.move(shiftKey ? -1 : 1),
      Escape: () => byId("timeline").focus(),
    }[key];
  }
  if (target.id === "find") {
    return { Enter: () => overview.move(1), ArrowDown: () => overview.move(1) }[key];
  }
  if (target.matches(":read-write:not(#offset)")) return; // The reader is typing.
  if (key === "Escape") return () => app.escape();
  if (key === "?") return () => byId("keys").showPopover();
  if (app.view === "overview") {
    return {
      ArrowUp: () => overview.move(-1),
      ArrowDown: () => overview.move(1),
      "/": () => byId("find").focus(),
    }[key];
  }
  if (app.view !== "explorer" || target.id === "offset") return;
  // A closed menu would take these keys as the choice of another thread.
  if (target.id === "thread" && /^(Arrow|Page)(Up|Down)$/.test(key))
    return () => target.showPicker?.();
  const inList = target.id === "timeline";
  return {
    ArrowLeft: () => app.step(-1, shiftKey),
    ArrowRight: () => app.step(1, shiftKey),
    ArrowUp: inList && (() => timeline.move(-1)),
    ArrowDown: inList && (() => timeline.move(1)),
    Home: () => app.go(app.thread.events[0]),
    End: () => app.go(app.thread.events.at(-1)),
    n: () => timeline.move(1),
    p: () => timeline.move(-1),
    "/": () => byId("search").focus(),
  }[key];
}
