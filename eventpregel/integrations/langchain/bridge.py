"""Carries a run's config into LangChain, and LangChain's into a run."""

from typing import Any

from langchain_core.runnables.config import var_child_runnable_config

from eventpregel.runtime.attempt import Attempt
from eventpregel.runtime.run import Run
from eventpregel.runtime.scope import Config, Observer


def ambient_config() -> Config | None:
    return var_child_runnable_config.get()


class _ConfigCarrier:
    def enter(self, attempt: Attempt) -> None:
        if attempt.node.action is not None or attempt.node.routers:
            var_child_runnable_config.set(attempt.config)  # type: ignore[arg-type]

    def leave(self, attempt: Attempt, result: Any, error: BaseException | None) -> None:
        pass

    def close(self, output: Any, error: BaseException | None) -> None:
        pass


def observe(run: Run, given: Any) -> Observer | None:
    return _ConfigCarrier()
