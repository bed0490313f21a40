"""A second reader of the log, which follows docs/log-format.md and shares no code with the first.

It copies freely and folds a branch's source from the start: it is meant to be read, not to be fast.
"""

import json
import sqlite3
from hashlib import sha256


def copy(tree):
    return json.loads(json.dumps(tree))


def follow(tree, path):
    for step in path:
        tree = tree[step]
    return tree


def patch(tree, delta):
    root = [copy(tree)]
    for name, path, *rest in copy(delta):
        *way, last = 0, *path
        parent = follow(root, way)
        if name == "set":
            parent[last] = rest[0]
        elif name == "remove":
            del parent[last]
        else:
            parent[last] = splice(parent[last], *rest)
    return root[0]


def splice(old, start, count, inserted):
    if isinstance(old, dict):
        return dict(splice(list(old.items()), start, count, list(inserted.items())))
    return old[:start] + inserted + old[start + count :]


def tagged(tree, tag):
    return isinstance(tree, dict) and tree.get("$") == tag


def change(values, key, how, authors):
    writes = [tree for author in authors for name, tree in author.writes if name == key]

    def resolve(part):
        return (
            follow(writes[part["index"]], part.get("path", [])) if tagged(part, "write") else part
        )

    if how == "take":
        values[key] = writes[-1]
    elif how == "extend":
        values[key] = values[key] + [item for write in writes for item in write]
    elif how == "clear":
        values.pop(key, None)
    else:
        values[key] = patch(values.get(key), [[*op[:-1], resolve(op[-1])] for op in how])


def rekey(tree, entry):
    if not isinstance(tree, dict) or "$" in tree:
        return tree
    keys = {old: new for old, new in entry.get("keys", {}).items() if old in tree}
    return {keys.get(key, key): value for key, value in tree.items() if key not in keys.values()}


def arrived(key, tree, entry):
    if not key.startswith("join:"):
        return tree
    if isinstance(tree, list):
        return [arrived(key, node, entry) for node in tree]
    return entry.get("nodes", {}).get(tree, tree)


class Task:
    """Also an author of an input, a command or an edit. A route is `[node]` or `[node, arg]`."""

    def __init__(self, arg=None, writes=None, routes=()):
        self.arg, self.writes, self.routes = arg, writes, routes
        self.to_parent, self.calls, self.questions, self.scopes = False, {}, {}, {}


class Frame:
    def __init__(self, persistent=False):
        self.persistent, self.graph, self.caller = persistent, None, None
        self.values, self.saved, self.versions, self.tasks = {}, {}, {}, {}
        self.agenda, self.intent, self.clears = [], [], False
        self.call, self.is_displaced = None, False

    def migrate(self, entry, outer, effects):
        def pending(place, tree):
            return patch(tree, entry.get("pending", {}).get(place, []))

        def route(given, place, names):
            node, *arg = given
            node = names.get("nodes", {}).get(node, node)
            return [node, *(pending(place, rekey(each, names)) for each in arg)]

        self.values, self.versions = rekey(self.values, entry), rekey(self.versions, entry)
        self.saved = rekey({k: arrived(k, tree, entry) for k, tree in self.saved.items()}, entry)
        self.agenda = [route(due, f"agenda/{n}", entry) for n, due in enumerate(self.agenda)]
        for key, task in [*self.tasks.items(), *enumerate(self.intent)]:
            names = outer if task.to_parent else entry
            task.arg = pending(f"arg/{key}/0", rekey(task.arg, entry))
            task.routes = [route(r, f"route/{key}/{n}", names) for n, r in enumerate(task.routes)]
            if task.writes:
                keys = names.get("keys", {})
                writes = [[keys.get(k, k), arrived(k, tree, names)] for k, tree in task.writes]
                task.writes = pending(f"writes/{key}", writes)
            for _, value in task.questions.values():
                if isinstance(value, dict) and "answer_with" in value:
                    value["effect"] = effects.get(value["effect"], value["effect"])
        for key, how in entry.get("values", {}).items():
            change(self.values, key, how, [])
            self.saved.pop(key, None)
            version = self.versions.pop(key, 0)
            self.versions |= {} if how == "clear" else {key: version + 1}


class Thread:
    """Has a method for each kind of event, which takes the frame of its `ns` and its payload."""

    def __init__(self):
        self.graphs, self.slots, self.frames = {}, {}, {"": Frame()}

    def state(self):
        root = self.frames[""]
        keys = self.graphs[root.graph]["outline"]["keys"]
        return {key: root.values[key] for key in keys if key in root.values}

    def waiting(self, ns=""):
        if self.frames[ns].intent and self.frames[ns].clears:
            return
        for task_id, task in self.frames[ns].tasks.items():
            if task.writes is None:
                yield from (key for key, (status, _) in task.questions.items() if status == "open")
                for child in self.called_by(ns, task_id):
                    yield from () if self.frames[child].is_displaced else self.waiting(child)

    def called_by(self, ns, task_id):
        return [name for name, frame in self.frames.items() if frame.caller == [ns, task_id]]

    def close_called(self, ns, task_ids):
        for task_id in task_ids:
            for child in self.called_by(ns, task_id):
                self.close(child)

    def close(self, ns):
        frame = self.frames[ns]
        self.close_called(ns, frame.tasks)
        frame.caller = None
        if not frame.persistent:
            del self.frames[ns]

    def adopt(self, frame, graph):
        if frame.graph != graph:
            frame.graph = graph
            for mine, field in (frame.values, "initial"), (frame.saved, "saved"):
                given = self.graphs[graph].get(field, {})
                mine.update({key: given[key] for key in given if key not in frame.versions})

    def unpack(self, packed, lane, *slot):
        name = ":".join([str(lane), *slot] if lane else slot)
        tree = patch(self.slots[name], packed["ops"]) if tagged(packed, "ref") else packed
        self.slots[name] = tree
        return tree

    def output(self, frame, event, task):
        task.writes, task.routes = [], []
        for key, tree, *lane in event.get("writes", []):
            if lane:
                tree = self.unpack(tree, lane[0], "write", key)
            elif tagged(tree, "ref"):
                tree = patch(
                    (frame.values if tree["of"] == "channel" else task.arg)[key], tree["ops"]
                )
            task.writes.append([key, tree])
        for _, node, *arg in event.get("routes", []):
            lane = arg.pop() if len(arg) == 2 else 0
            task.routes.append([node, *(self.unpack(each, lane, "send", node) for each in arg)])
        return task

    def graph_declared(self, root, event):
        self.graphs[event["graph"]] = event
        if root.graph is None:
            self.adopt(root, event["graph"])

    def run_started(self, frame, event):
        frame = self.frames[event["ns"]] = frame or Frame(event.get("persistent", False))
        self.adopt(frame, event["graph"])
        frame.caller, frame.call = event.get("caller", [])[:2], event.get("caller", [])[2:3]
        frame.is_displaced = False
        for call in event.get("displaces", []):
            for other in self.frames.values():
                other.is_displaced |= (other.caller, other.call) == (frame.caller, [call])
        if event["mode"] == "input":
            frame.clears = True
            given = self.unpack(event.get("input"), event.get("lane"), "input", event["graph"])
            if "__start__" in self.graphs[event["graph"]]["outline"]["nodes"]:
                frame.intent = [Task(writes=[], routes=[["__start__", given]])]
            else:
                frame.intent = [Task(writes=list(given.items()))]
        elif "writes" in event or "routes" in event:
            frame.intent, frame.clears = [self.output(frame, event, Task())], False

    def state_edited(self, frame, event):
        self.adopt(frame, event["graph"])
        frame.intent = [self.output(frame, update, Task()) for update in event["updates"]]
        frame.clears = event["mode"] == "clear"

    def graph_migrated(self, root, event):
        entries = {entry["ns"]: entry for entry in event.get("frames", [])}
        moved = {ns: entry.get("to", ns) for ns, entry in entries.items()}
        for ns, frame in self.frames.items():
            outer = entries.get(frame.caller[0], {}) if frame.caller else {}
            frame.migrate(entries.get(ns, {}), outer, event.get("effects", {}))
            if ns in entries:
                frame.graph = None
                self.adopt(frame, entries[ns]["graph"])
            if frame.caller:
                frame.caller[0] = moved.get(frame.caller[0], frame.caller[0])
        self.frames = {moved.get(ns, ns): frame for ns, frame in self.frames.items()}

    def step_planned(self, frame, event):
        before, frame.tasks, taken = frame.tasks, {}, []
        for planned in event["tasks"]:
            indexes = [index for _, _, index in planned["triggers"]]
            taken += indexes
            key = planned["id"]
            frame.tasks[key] = before.get(key) or Task(*frame.agenda[indexes[0]][1:])
        frame.agenda = [due for index, due in enumerate(frame.agenda) if index not in taken]

    def task_wrote(self, frame, event):
        task = self.output(frame, event, frame.tasks[event["task"]])
        task.to_parent = event.get("to_parent", False)

    def task_failed(self, frame, event):
        calls = frame.tasks[event["task"]].calls
        for call in calls.keys() & event.get("forget", []):  # The rest are calls of subgraphs.
            calls[call][1:] = "forgotten", None

    def effect_started(self, frame, event):
        args = self.unpack(event["args"], event.get("lane"), "args", event["node"], event["name"])
        frame.tasks[event["task"]].calls[event["call"]] = [args, "started", None]
        task = frame.tasks[event["task"]]
        for key, question in task.questions.items():
            if question[0] == "open" and task.scopes[key].startswith(event["call"] + ":"):
                question[0] = "replaced"

    def effect_finished(self, frame, event):
        value = event.get("error")
        if event["outcome"] == "returned":
            slot = "result", event["node"], event["name"]
            value = self.unpack(event.get("result"), event.get("lane"), *slot)
        frame.tasks[event["task"]].calls[event["call"]][1:] = event["outcome"], value

    def interrupt_raised(self, frame, event):
        if "breakpoint" not in event:
            questions = frame.tasks[event["task"]].questions
            for void in event.get("replaces", []):
                questions[void][0] = "replaced"
            value = self.unpack(event.get("value"), event.get("lane"), "question", event["node"])
            questions[event["id"]] = ["open", copy(value)]
            frame.tasks[event["task"]].scopes[event["id"]] = event.get("scope", "")

    def interrupt_answered(self, frame, event):
        frame.tasks[event["task"]].questions[event["id"]][0] = "answered"
        self.unpack(event["answer"], event.get("lane"), "answer", event["node"])

    def writes_rejected(self, frame, event):
        frame.intent = []
        for task_id in event["tasks"]:
            frame.tasks[task_id].writes = None

    def versions_bumped(self, frame, event):
        authors, frame.intent, over = frame.intent, [], []
        if event.get("source", "loop") in ("loop", "partial"):
            over = [
                key for key, t in frame.tasks.items() if t.writes is not None and not t.to_parent
            ]
            authors = [frame.tasks[key] for key in over]
        for key, (version, how) in event.get("channels", {}).items():
            change(frame.values, key, how, authors)
            frame.versions[key] = version
        for key, how in event.get("saved", {}).items():
            change(frame.saved, key, how, authors)
        over += event.get("cancelled", [])
        self.close_called(event["ns"], over)
        frame.tasks = {key: task for key, task in frame.tasks.items() if key not in over}
        dropped = event.get("unscheduled", [])
        frame.agenda = [due for index, due in enumerate(frame.agenda) if index not in dropped]
        frame.agenda += [route for author in authors for route in author.routes]
        frame.agenda += [[node] for node, _ in event.get("woke", [])]

    def run_ended(self, frame, event):
        if event["status"] == "done" and frame.caller:
            self.close(event["ns"])

    def thread_deleted(self, root, event):
        pass

    thread_described = run_accepted = cancel_requested = run_settled = thread_deleted


def rows(path, name):
    """The thread's events as (kind, payload, hash), each checked against the chain."""
    connection = sqlite3.connect(path)
    query = 'SELECT kind, at, payload, hash FROM events WHERE thread = ? ORDER BY "offset"'
    found, previous = connection.execute(query, [name]).fetchall(), ""
    connection.close()
    for offset, (kind, at, payload, stored) in enumerate(found):
        fields = [previous, name, str(offset), kind, at, sha256(payload.encode()).hexdigest()]
        previous = sha256("\n".join(fields).encode()).hexdigest()
        if previous != stored:
            raise ValueError(f"Offset {offset} of {name!r} does not match its hash.")
        yield kind, json.loads(payload), stored


def read(path, name):
    """The thread after each of its events, with that event's hash. The next event changes it."""
    thread = Thread()
    for kind, event, stored in rows(path, name):
        if kind == "branched":
            source = read(path, event["source"])
            thread = next(past for past, found in source if found == event["source_hash"])
        else:
            getattr(thread, kind)(thread.frames.get(event.get("ns", "")), event)
        yield thread, stored
