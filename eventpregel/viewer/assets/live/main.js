// Starts the page on the server that it came from.

async function startLive() {
  try {
    document.body.classList.add("live");
    const app = new LiveApp(await ask("about"));
    byId("app").hidden = false;
    byId("notice").hidden = true;
    listenForKeys(app);
    await app.open(app.journey.address);
  } catch (error) {
    fill(byId("notice"), `This page could not show the log. ${error.message}`).hidden = false;
    if (!(error instanceof Refusal)) throw error;
  } finally {
    byId("notice").ariaBusy = null;
  }
}

startLive();
