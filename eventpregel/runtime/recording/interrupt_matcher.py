"""The questions of one attempt: which have answers, and which are now to be logged."""

from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NamedTuple, NoReturn

from eventpregel.core.calls.decision import HANDLER
from eventpregel.core.commands import Interrupt
from eventpregel.core.errors import QuestionChangedError, StoredTypeError, UnstorableValueError
from eventpregel.core.events import InterruptAnswered, InterruptRaised
from eventpregel.core.ids import long_id
from eventpregel.core.packing import slot
from eventpregel.core.projection import IMPORTED, Question
from eventpregel.core.values.digest import digest
from eventpregel.core.values.trees import TAG, Codec, Tree
from eventpregel.runtime.control_flow import Paused
from eventpregel.runtime.recording.site import Site

_IMPORTS_INTO: Final = (IMPORTED, HANDLER)


class Asked(NamedTuple):
    question: Question
    aside: bool  # from a coroutine of its own, which may have overtaken another


class _Logged(NamedTuple):
    """A scope's questions from earlier attempts, arranged so that thousands stay quick."""

    waiting: deque[Question]  # to be claimed, oldest first
    by_digest: dict[str, list[Question]]  # the same, once one has come out of turn
    twins: Counter[str]  # by digest, those that this attempt has made included
    has_imports: bool


class InterruptMatcher:
    """An answer belongs to the question that was shown, so questions are matched by their value."""

    _complaint: Exception | None = None

    def __init__(self, site: Site, digest_today: Callable[[Tree], str]) -> None:
        self.task, self.attempt, self.place = site.task, site.attempt, site.place
        self.codec, self.writer, self.projection = site.codec, site.writer, site.writer.projection
        self._program, self.digest_today = site.program, digest_today
        self.asked: dict[str, Asked] = {}  # by id
        self._claimed: dict[str, set[str]] = {}
        self._logged: dict[str, _Logged] = {}
        self._answered: dict[tuple[str, str], Question] = {}

    def enter(self, scope: str) -> None:
        self._claimed.pop(scope, None)
        self._logged.pop(scope, None)

    def ask(self, scope: str, value: Tree, schema: Tree, *, bind: bool, aside: bool) -> Question:
        """This question with its answer, or `Paused` if it has none yet."""
        fingerprint = digest(value)
        with self.writer.lock:
            found = self._matching(scope, value, fingerprint)
            if found is None and _is_inner(scope):
                found = self._claim_imported(scope, value, fingerprint)
            if found is None and self.task.questions and (earlier := self._displaced(scope)):
                first = earlier[0]
                is_own_edit = first.alone and first.edits < first.own_edit == self.projection.edits
                found = first if is_own_edit or not bind else None
            found = found or self._make(scope, value, fingerprint, schema)
            self._claimed.setdefault(scope, set()).add(found.id)
            if found.status == "answered":
                self._answered[scope, fingerprint] = found
                return found
        raise self._pause_on(found, aside)

    def _matching(self, scope: str, value: Tree, fingerprint: str) -> Question | None:
        """The oldest unclaimed question with this value."""
        logged, claims = self._logged_in(scope), self._claimed.get(scope, ())
        if logged.has_imports:
            # An imported answer may have lost its question. It then has no digest, and fits any.
            free = self.unclaimed(scope)
            return next((q for q in free if not q.digest or self._is(q, value, fingerprint)), None)
        while logged.waiting and logged.waiting[0].id in claims:
            logged.waiting.popleft()
        if logged.waiting and logged.waiting[0].digest == fingerprint:
            return logged.waiting[0]
        if not logged.by_digest:  # They come in another order, or their classes have changed.
            for question in logged.waiting:
                for each in {question.digest, self.digest_today(question.value)}:
                    logged.by_digest.setdefault(each, []).append(question)
        return next((q for q in logged.by_digest.get(fingerprint, ()) if q.id not in claims), None)

    def _logged_in(self, scope: str) -> _Logged:
        if scope not in self._logged:
            questions = self._questions(scope)
            has_imports = any(q.scope in _IMPORTS_INTO or not q.digest for q in questions)
            twins = Counter(question.digest for question in questions)
            self._logged[scope] = _Logged(deque(self.unclaimed(scope)), {}, twins, has_imports)
        return self._logged[scope]

    def ask_anew(self, scope: str, value: Tree, aside: bool) -> Paused:
        """The pause for a question of the engine's, whatever answers this scope has had."""
        self.enter(scope)
        is_open = (q for q in self._questions(scope) if q.status == "open")
        found = next((q for q in is_open if q.digest == digest(value)), None)
        return self._pause_on(found or self._make(scope, value, digest(value), None), aside)

    def withdraw(self, scope: str) -> None:
        self.asked = {key: each for key, each in self.asked.items() if each.question.scope != scope}

    def _make(self, scope: str, value: Tree, fingerprint: str, schema: Tree) -> Question:
        twins = self._logged_in(scope).twins
        while True:  # A log that was cut among equal questions may hold only the later ones.
            new_id = long_id(f"{self.task.id}/{scope}/{fingerprint}/{twins[fingerprint]}")
            twins[fingerprint] += 1
            if new_id not in self.task.questions:
                return Question(new_id, scope, value, fingerprint, True, -1, schema)

    def refuse_answer(self, scope: str, value: Tree, error: Exception, *, aside: bool) -> NoReturn:
        self._complaint = error
        raise self._pause_on(self._answered[scope, digest(value)]._replace(edits=-1), aside)

    def _pause_on(self, question: Question, aside: bool) -> Paused:
        with self.writer.lock:
            self.asked.setdefault(question.id, Asked(question, aside))
        return Paused((shown(question, self.codec),))

    def _questions(self, scope: str) -> list[Question]:
        scopes = (scope,) if scope else (scope, IMPORTED)
        return [q for q in self.task.questions.values() if q.scope in scopes]

    def _is(self, question: Question, value: Tree, fingerprint: str) -> bool:
        """Compared as values: a class may have grown, and an import has shapes of its own."""
        if question.digest == fingerprint:
            return True
        if question.digest and question.scope in _IMPORTS_INTO:
            with suppress(StoredTypeError, UnstorableValueError):
                today = self.codec.encode(self.codec.decode(question.value))
                return digest(_without_given(today)) == digest(_without_given(value))
        return bool(question.digest) and self.digest_today(question.value) == fingerprint

    def _claim_imported(self, scope: str, value: Tree, fingerprint: str) -> Question | None:
        """An import cannot tell which tool asked, so a tool may claim the very same question."""
        free = (q for q in self.unclaimed("") if q.scope == IMPORTED)
        found = next((q for q in free if self._is(q, value, fingerprint)), None)
        if found is None:
            return None
        self._logged_in(scope).twins[fingerprint] += 1
        # Logged as the tool's, or it would be free again once the tool is served from the log.
        own = found._replace(scope=scope, value=value, digest=fingerprint)
        if found.status == "answered":
            # Under an id of its own, so that the first answer stays on record with its actor.
            own = own._replace(id=long_id(f"{found.id}/{scope}"))
            self._log(own, found.alone, [found])
            answer, lane = self.writer.pack(found.answer, slot("answer", self.task.node))
            self.writer.append(InterruptAnswered(*self.place, own.id, answer, lane=lane))
        else:
            self._log(own, found.alone, [])
        return self.task.questions[own.id]

    def _displaced(self, scope: str) -> list[Question]:
        """The questions in whose place a new one is asked."""
        free = self.unclaimed(scope)
        if any(not q.digest and q.status == "replaced" for q in self._questions(scope)):
            return [q for q in free if q.scope != IMPORTED]  # A lost one may be coming up again.
        return free

    def _lost(self) -> list[Question]:
        """The imported answers without a question that this attempt has not come to."""
        return [q for scope in ("", HANDLER) for q in self.unclaimed(scope) if not q.digest]

    def suspend(self, void: list[Question], is_current: Callable[[str], bool]) -> Exception | None:
        """Log this attempt's open questions. Returns an error if an answer could not be used."""
        changed, decode = self._complaint, self._program.reading_codec.decode
        per_scope = Counter(asked.question.scope for asked in self.asked.values())
        # An open question lapses with the call that it was about, or that an edit has replaced.
        lapsed = void + [
            q
            for q in self.task.questions.values()
            if q.status == "open" and q.id not in self.asked
            if q.is_confirmation or (q.edits < self.projection.edits and not is_current(q.scope))
        ]
        for question, aside in map(self.asked.__getitem__, sorted(self.asked)):
            if question.edits == self.projection.edits and not lapsed:
                continue  # logged before, and still listed
            is_new = question.id not in self.task.questions and not question.is_confirmation
            stale = self._displaced(question.scope) if is_new and not aside else []
            answered = next((q for q in stale if q.status == "answered"), None)
            if answered is not None and answered.edits == self.projection.edits:
                values = map(decode, (answered.value, question.value))
                changed = changed or QuestionChangedError(self.task.node, *values)
            self._log(question, per_scope[question.scope] == 1 and not aside, stale + lapsed)
            lapsed = []
        return changed

    def _log(self, question: Question, alone: bool, stale: list[Question]) -> None:
        if _is_inner(question.scope):
            # Lost answers go by their order alone. Any of those left may have been this tool's.
            stale = [*stale, *self._lost()]
        value, lane = self.writer.pack(question.value, slot("question", self.task.node))
        about = question.digest, question.scope, self.attempt, alone, [q.id for q in stale]
        ns, step, task, node = self.place
        schema = question.response_schema
        self.writer.append(
            InterruptRaised(ns, step, task, node, question.id, value, *about, schema, lane=lane)
        )

    def unclaimed(self, scope: str) -> list[Question]:
        claims = self._claimed.get(scope, ())
        return [q for q in self._questions(scope) if q.status != "replaced" and q.id not in claims]


def _is_inner(scope: str) -> bool:
    """Whether this is the scope of a tool, a `@task` or another effect."""
    return scope not in ("", *_IMPORTS_INTO)


def _without_given(tree: Tree) -> Tree:
    """A dump of a model does not say which fields were given, and which are defaults."""
    if type(tree) is list:
        return [_without_given(item) for item in tree]
    if type(tree) is not dict:
        return tree
    inner = {key: _without_given(item) for key, item in tree.items()}
    return inner | {"given": []} if TAG in tree and "given" in tree else inner


def shown(question: Question, codec: Codec) -> Interrupt:
    return Interrupt(
        codec.decode(question.value), question.id, codec.decode(question.response_schema)
    )
