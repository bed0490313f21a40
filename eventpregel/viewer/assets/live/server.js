// Asking the server that the page came from. A token goes only in a header, and is kept by the tab.

const BASE = `${location.origin}${location.pathname.replace(/\/?$/, "/")}page/`;
const LONGEST_PAUSE = 10_000;

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

/** Posts an object or JSON text. A caller who is not known is asked for a token first. */
async function ask(path, body = {}) {
  for (;;) {
    const token = sessionStorage.getItem(BASE);
    const response = await fetch(BASE + path, {
      method: "POST",
      headers: {
        "Content-Type": "application/json",
        ...(token && { Authorization: `Bearer ${token}` }),
      },
      body: typeof body === "string" ? body : JSON.stringify(body),
    }).catch(() => Promise.reject(new Refusal(0, "The server cannot be reached.")));
    if (response.ok) return response.json();
    const { status } = response;
    const { detail = `The server replied ${status}.` } = await response.json().catch(() => ({}));
    if (status !== 401) throw new Refusal(status, detail);
    await signIn(token !== null);
  }
}

function signOut() {
  sessionStorage.removeItem(BASE);
  location.reload();
}

/** Shows the form. Signing in loads the page anew, since it may be as another caller. */
function signIn(wasRefused) {
  sessionStorage.removeItem(BASE);
  if (!byId("sign-in")) {
    const pattern = "\\s*[ -~]+\\s*"; // what a header can hold
    const token = h("input", { type: "password", required: true, pattern, autocomplete: "off" });
    const onsubmit = (submit) => {
      submit.preventDefault();
      sessionStorage.setItem(BASE, token.value.trim());
      location.reload();
    };
    byId("app").hidden = byId("notice").hidden = true;
    document.body.append(
      h(
        "form.pane",
        { id: "sign-in", onsubmit },
        h("h1", "eventpregel"),
        wasRefused && h("p.bad", { role: "alert" }, "The server does not know that token."),
        h("label", "Your token for this server", token),
        h("button.primary", "Sign in"),
        h("p.dim", "It is kept until this tab is closed."),
      ),
    );
    token.focus();
  }
  return new Promise(() => {});
}

/** Calls `refresh` for ever, while the page is in sight. Costly calls are made less often. */
async function poll(refresh, shortest) {
  for (let taken = 0; ;) {
    await sleep(Math.min(Math.max(shortest(), 5 * taken), LONGEST_PAUSE));
    const start = performance.now();
    if (!document.hidden) await refresh();
    taken = performance.now() - start;
  }
}
