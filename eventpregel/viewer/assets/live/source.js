// The source that asks a server. It holds one thread's family at a time.

const TYPING_PAUSE = 200;

class LiveSource {
  #log;
  #queue = Promise.resolve();

  constructor(about) {
    this.about = about;
  }

  /** The thread as it is now, which is the same object as before if nothing has happened. */
  thread(id) {
    const loaded = this.#queue.then(() => this.#load(id)); // Each builds on the one before.
    this.#queue = loaded.catch(() => {});
    return loaded;
  }

  /** The next thread is loaded whole, with the forks that it has by then. */
  forget() {
    this.#queue = this.#queue.then(() => (this.#log = undefined));
  }

  async #load(id) {
    const known = this.#log?.threads.get(id);
    const old = known && this.#log.data;
    const had = old && {
      edition: old.edition,
      events: old.events.length,
      values: old.texts.length,
    };
    const news = await ask("thread", { thread: id, stamp: known?.stamp, ...had });
    if (!news) return known;
    if (news.edition === old?.edition) {
      for (const part of ["events", "texts", "bases"]) news[part] = old[part].concat(news[part]);
      // A drawing is laid out once for each object.
      const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
      news.drawings = news.drawings.map((drawing, at) =>
        isSame(drawing, old.drawings[at]) ? old.drawings[at] : drawing,
      );
    }
    this.#log = new Log({ ...news, source: this.about.source ?? undefined });
    return this.#log.threads.get(id);
  }
}

/** A row as the server gives it, with what the overview needs besides. */
function overviewRow({ first, parent, ...row }, text) {
  const address = { thread: row.id, at: first, q: first === undefined ? undefined : text.trim() };
  return { ...row, parent: parent ?? undefined, divergences: [], address };
}
