"""Optional bridges to other libraries, each loaded on first use.

They may use `graph` and every layer below it. Those layers know them only through
`runtime.hooks` and `runtime.bridge`, so the engine works with none of them installed.
"""
