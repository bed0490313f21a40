// LangGraph's JavaScript SDK, unmodified. Usage: node client.mjs SDK_FOLDER URL TOKEN GATE_FILE
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const [folder, apiUrl, apiKey, gate] = process.argv.slice(2);
const { Client } = createRequire(`${folder}/`)("@langchain/langgraph-sdk");
const client = new Client({ apiUrl, apiKey, callerOptions: { maxRetries: 0 } });
const { assistants, threads, runs, store } = client;
const fresh = async () => (await threads.create()).thread_id;
const hi = { messages: [{ type: "human", content: "hi" }] };

async function all(stream) {
  const parts = [];
  for await (const part of stream) parts.push(part);
  return parts;
}

const checks = {
  async assistants() {
    assert.equal((await assistants.search({ graphId: "chat" }))[0].assistant_id, "chat");
    assert.equal((await assistants.get("chat")).graph_id, "chat");
    assert.ok((await assistants.getSchemas("chat")).state_schema.properties.messages);
    assert.ok((await assistants.getGraph("nested", { xray: 1 })).nodes.some((n) => n.id === "in:ask"));
    await assert.rejects(new Client({ apiUrl, apiKey: null }).assistants.search(), { status: 401 });
  },

  async chat() {
    const { thread_id: thread } = await threads.create({ metadata: { app: "js" } });
    let created;
    const parts = await all(
      runs.stream(thread, "chat", {
        input: hi,
        streamMode: ["values", "messages-tuple", "updates", "custom", "tools", "checkpoints"],
        streamResumable: true,
        onDisconnect: "continue",
        onRunCreated: (run) => (created = run),
      }),
    );
    assert.deepEqual(created, { run_id: parts[0].data.run_id, thread_id: thread });
    const tokens = parts.filter((part) => part.event === "messages").map((part) => part.data[0]);
    assert.equal(tokens.map((token) => token.content).join(""), "you said hi");
    assert.equal(tokens[0].type, "AIMessageChunk");
    const [head, before] = await threads.getHistory(thread);
    assert.deepEqual(head.values, parts.findLast((part) => part.event === "values").data);
    const again = await runs.wait(thread, "chat", { input: null, checkpoint: before.checkpoint });
    assert.equal(again.messages.length, 2);
    await threads.updateState(thread, { values: { messages: ["edited"] }, asNode: "reply" });
    assert.equal((await threads.getState(thread)).values.messages[2].content, "edited");
    await threads.update(thread, { metadata: { seen: true } });
    const copy = await threads.copy(thread);
    const found = await threads.search({ metadata: { app: "js", seen: true }, status: "idle" });
    assert.deepEqual(found.map((each) => each.thread_id), [copy.thread_id, thread]);
    await threads.delete(copy.thread_id);
    await assert.rejects(threads.get(copy.thread_id), { status: 404 });
  },

  async approval() {
    const thread = await fresh();
    const how = { input: {}, streamMode: "updates", streamSubgraphs: true };
    const parts = await all(runs.stream(thread, "nested", how));
    assert.match(parts[1].event, /^updates\|in:/);
    const [{ id, value }] = parts.at(-1).data.__interrupt__;
    assert.equal(value, "pay?");
    const answer = { command: { resume: { [id]: "yes" } }, strictResume: true };
    assert.deepEqual(await runs.wait(thread, "nested", answer), { trail: ["begin", "yes"] });
    await assert.rejects(runs.wait(thread, "nested", answer), { status: 409 });
  },

  async reconnecting() {
    const thread = await fresh();
    const how = { input: { note: gate }, streamMode: ["updates", "custom"] };
    const { run_id: run } = await runs.create(thread, "slow", how);
    let lastEventId;
    for await (const part of runs.joinStream(thread, run, { lastEventId: "-1" })) {
      lastEventId = part.id;
      if (part.event === "custom") break;
    }
    const second = (multitaskStrategy) => runs.create(thread, "slow", { ...how, multitaskStrategy });
    await assert.rejects(second("reject"), { status: 409 });
    await assert.rejects(second("rollback"), /rollback/);
    await runs.cancel(thread, (await second("enqueue")).run_id, true);
    writeFileSync(gate, "");
    const rest = await all(runs.joinStream(thread, run, { lastEventId }));
    assert.deepEqual(rest.flatMap((part) => Object.keys(part.data)), ["wait", "begin"]);
    assert.deepEqual((await runs.join(thread, run)).trail, ["paid", "waited", "begin"]);
    assert.deepEqual((await runs.list(thread)).map((each) => each.status), ["interrupted", "success"]);
  },

  async stateless() {
    assert.equal((await runs.wait(null, "chat", { input: hi })).messages.length, 2);
    await assert.rejects(runs.wait(null, "failing", { input: {} }), /ValueError: declined/);
  },

  async store() {
    await store.putItem(["notes", "js"], "k", { n: 1 });
    assert.deepEqual((await store.getItem(["notes", "js"], "k")).value, { n: 1 });
    assert.equal((await store.searchItems(["notes"], { filter: { n: 1 } })).items.length, 1);
    assert.deepEqual((await store.listNamespaces()).namespaces, [["notes", "js"]]);
    await store.deleteItem(["notes", "js"], "k");
    assert.equal(await store.getItem(["notes", "js"], "k"), null);
  },
};

for (const [name, check] of Object.entries(checks)) {
  await check().catch((error) => {
    console.error(name, error.stack);
    process.exit(1);
  });
  console.log(name);
}
