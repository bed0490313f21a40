"""OpenTelemetry traces, derived from the log. A run does nothing for them, and waits for nothing.

`spans` turns a thread's events into spans, which `calls` and `messages` describe by the GenAI
conventions. `following` finds the events that are new, and only `otlp` imports the SDK.
"""
