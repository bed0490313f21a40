// The URL's fragment, and the browser's history. An address is a plain object of its parameters.

// Browsers limit how often a page may change its URL, and scrubbing would pass the limit.
const ADDRESS_DELAY = 150;

/** The address of an event, as a thread that has it or inherits it shows it. */
const addressOf = (event, thread = event.thread) => ({
  thread: thread.id,
  at: event.offset,
  in: event.thread === thread ? undefined : event.thread.name,
});

function fragmentOf(address) {
  const given = Object.entries(address).filter(([, value]) => value || value === 0);
  return `#${new URLSearchParams(given)}`;
}

class BrokenLink extends Error {
  /** `thread` is the one that was meant, if it is there. */
  constructor(message, thread) {
    super(message);
    this.thread = thread;
  }
}

/** The event that an address names, by default the last. No other is ever put in its place. */
function locate(thread, at, ancestor) {
  const home = ancestor ? thread.log.threads.get(ancestor) : thread;
  const name = preview(ancestor ?? thread.id);
  if (!home) throw new BrokenLink(`This page has no thread ${name}.`, thread);
  if (!home.count) throw new BrokenLink(`No event of ${name} can be read. ${home.error}`);
  const event = at === undefined ? home.events.at(-1) : /^\d+$/.test(at) && home.events[Number(at)];
  if (!event) {
    const range = `Its offsets run from 0 to ${home.count - 1}.`;
    throw new BrokenLink(`Thread ${name} has no offset ${isolate(at)}. ${range}`, home);
  }
  if (home !== thread && !storyOf(thread).includes(event))
    throw new BrokenLink(`Thread ${preview(thread.id)} does not inherit ${placeOf(event)}.`, home);
  return event;
}

/** Keeps the URL in step with the page. Small moves replace an entry, and jumps add one. */
class Journey {
  #timer;

  /** `current` returns the address of what is shown, and `open` shows one. */
  constructor(current, open) {
    this.current = current;
    addEventListener("popstate", () => {
      this.#timer = clearTimeout(this.#timer);
      open(this.address);
    });
  }

  get address() {
    return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  }

  /** The address from which the reader jumped here, unless a link from outside led here. */
  get origin() {
    return history.state?.origin;
  }

  note() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#settle(), ADDRESS_DELAY);
  }

  /** Adds an entry, so that Back returns to what is shown now. */
  push(address) {
    if (this.#timer) this.#settle();
    history.pushState({ origin: this.current() }, "", fragmentOf(address));
  }

  #settle() {
    this.#timer = clearTimeout(this.#timer);
    const address = this.current();
    if (address) history.replaceState(history.state, "", fragmentOf(address));
  }
}
